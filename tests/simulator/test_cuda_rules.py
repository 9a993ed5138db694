from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchgen
import yaml
from simulating import SIM, on, simulated_changes, unknown
from torch.nn.attention import SDPBackend, sdpa_kernel

from memfit import InputError
from memfit.core.units import MIB
from memfit.simulator import internals
from memfit.simulator.rules import attention, cpu, cuda

pytestmark = pytest.mark.simulates

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def attend(dtype, masked=False, key_heads=8, dropout=0.0, head_dim=64):
    query = unknown(2, 8, 256, head_dim, dtype=dtype, requires_grad=True)
    key = unknown(2, key_heads, 256, head_dim, dtype=dtype, requires_grad=True)
    mask = torch.ones(2, 1, 256, 256, dtype=torch.bool, device=SIM) if masked else None
    output = F.scaled_dot_product_attention(query, key, key, mask, dropout, enable_gqa=key_heads != 8)
    output.sum().backward()
    assert (output.shape, query.grad.shape, key.grad.shape) == (query.shape, query.shape, key.shape)


@pytest.mark.parametrize(
    ("card", "problem", "kernel"),
    [
        ("a100-80gb", {"dtype": BF16}, "flash"),
        ("a100-80gb", {"dtype": BF16, "key_heads": 2}, "flash"),
        ("a100-80gb", {"dtype": BF16, "head_dim": 20}, "flash"),
        ("a100-80gb", {"dtype": BF16, "masked": True}, "efficient"),
        ("a100-80gb", {"dtype": FP32}, "efficient"),
        ("a100-80gb", {"dtype": FP32, "key_heads": 2}, "efficient" if torch.__version__ >= "2.14" else "math"),
        ("rtx-4090", {"dtype": BF16, "head_dim": 256, "dropout": 0.1}, "efficient"),
        ("h100-80gb", {"dtype": BF16, "masked": True}, "cudnn"),
        ("h100-80gb", {"dtype": BF16, "dropout": 0.1}, "flash" if torch.__version__ >= "2.12" else "cudnn"),
        ("mi300x", {"dtype": BF16}, "flash"),
        ("t4", {"dtype": FP16}, "efficient"),
        ("t4", {"dtype": BF16}, "math"),
        ("p100", {"dtype": FP16, "head_dim": 20}, "efficient"),
        ("cpu", {"dtype": FP32, "masked": True}, "flash"),
        ("cpu", {"dtype": FP32, "dropout": 0.1}, "math"),
    ],
)
def test_attention_runs_the_kernel_that_the_card_would(card, problem, kernel):
    with on(card) as simulation:
        attend(**problem)
    assert list(simulation.attention_kernels) == [kernel]


def test_a_pinned_kernel_that_cannot_run_says_why():
    with on("t4"), sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(InputError, match=r"capability 8.0"):
        attend(FP16)


@pytest.mark.parametrize("card", ["a100-80gb", "rtx-4090"])
def test_cudnn_runs_on_older_cards_only_if_it_is_pinned(card):
    with on(card) as simulation, sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attend(BF16)
    assert list(simulation.attention_kernels) == ["cudnn"]


@pytest.mark.parametrize("card", ["t4", "mi300x"])
def test_cudnn_cannot_be_pinned_where_pytorch_has_none(card):
    with on(card), sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(InputError, match="needs an NVIDIA GPU"):
        attend(FP16)


@pytest.mark.parametrize(
    ("card", "problem", "releases"),
    [
        ("h100-80gb", {"dropout": 0.1}, [11]),
        ("h100-80gb", {"dropout": 0.125}, [11, 12, 13, 14]),
        ("h100-80gb", {"head_dim": 256}, [11, 12, 13, 14]),
        ("h100-80gb", {"head_dim": 160}, [11, 12, 13]),
        ("b200", {"head_dim": 256}, [14]),
        ("b200", {"head_dim": 160}, []),
    ],
)
def test_each_release_has_its_own_rules_for_cudnn(card, problem, releases, monkeypatch):
    def kernel(minor):
        monkeypatch.setattr(attention, "_RELEASE", (2, minor))
        with on(card) as simulation:
            attend(BF16, **problem)
        return next(iter(simulation.attention_kernels))

    assert [minor for minor in range(11, 15) if kernel(minor) == "cudnn"] == releases


def test_a_script_can_turn_cudnn_down_as_in_pytorch(monkeypatch, request):
    with monkeypatch.context() as patch, on("h100-80gb") as by_variable:
        patch.setenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")
        attend(BF16)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with on("h100-80gb") as deterministic:
        attend(BF16)
    assert [*by_variable.attention_kernels, *deterministic.attention_kernels] == ["flash", "flash"]


@pytest.mark.parametrize("card", ["a100-80gb", "h100-80gb"])
@pytest.mark.parametrize("first", ["cudnn", "efficient"])
def test_a_scripts_own_priority_is_followed(card, first):
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with on(card) as simulation, sdpa_kernel(order if first == "cudnn" else order[::-1], set_priority=True):
        attend(BF16)
    assert list(simulation.attention_kernels) == [first]


def test_the_largest_call_of_cudnn_widens_the_margin():
    with on("h100-80gb") as simulation:
        for head_dim in (32, 128, 64):
            attend(BF16, head_dim=head_dim)
    finding = simulation.findings["cudnn-attention"]
    assert (finding.effect, finding.margin_bytes) == ("wider-margin", 2 * 8 * 256 * (128 + 1) * 4)


def changes_of(card, op, *operands):
    with on(card) as simulation:
        tensors = [unknown(*shape, dtype=dtype, requires_grad=dtype.is_floating_point) for shape, dtype in operands]
        with simulated_changes(simulation) as changes:
            result = op(*tensors)
        del result
    return changes


def test_dropout_keeps_one_byte_per_element():
    assert changes_of("t4", lambda x: F.dropout(x, 0.1), ((1000,), FP32)) == [1000, 4000]


@pytest.mark.parametrize(("dtype", "expected"), [(FP16, [4000]), (BF16, [4000, 4000, -4000])])
def test_softmax_widens_fp16_inside_its_kernel_but_copies_bf16(dtype, expected):
    assert changes_of("a100-80gb", lambda x: x.softmax(0, dtype=FP32), ((1000,), dtype)) == expected


def test_softmax_backward_holds_a_product():
    def backward(gradient, output):
        return torch._softmax_backward_data(gradient.detach(), output.detach(), 0, FP32)

    assert changes_of("t4", backward, ((1000,), FP32), ((1000,), FP32)) == [4000, 4000, -4000]


@pytest.mark.parametrize(("card", "workspace_bytes"), [("t4", 8_519_680), ("h100-80gb", 32 * MIB)])
def test_forward_and_backward_each_keep_one_workspace(card, workspace_bytes):
    def two_steps(weight):
        for _ in range(2):
            (weight @ weight).sum().backward()

    changes = changes_of(card, two_steps, ((8, 8), FP32))
    assert (changes.count(workspace_bytes), changes.count(-workspace_bytes)) == (2, 0)


def test_a_long_column_sum_is_staged():
    # By Reduce.cuh on 132 multiprocessors: 4,096 outputs x 66 blocks x 128 lanes x 4 bytes.
    assert 132 * MIB in changes_of("h100-80gb", lambda x: x.sum(0), ((8192, 4096), FP32))
    assert changes_of("h100-80gb", lambda x: x.sum(1), ((8192, 4096), FP32)) == [8192 * 4]


@pytest.mark.parametrize(("tokens", "sorts"), [(3072, False), (3073, True)])
def test_embedding_backward_sorts_past_3072_tokens(tokens, sorts):
    def backward(gradient, ids):
        return torch.ops.aten.embedding_dense_backward(gradient.detach(), ids, 50_000, -1, False)

    changes = changes_of("t4", backward, ((tokens, 64), FP16), ((tokens,), torch.int64))
    assert ((tokens + tokens // 10) * 64 * 4 in changes) == sorts


@pytest.mark.parametrize("platform", [cpu, cuda])
def test_every_rule_names_a_real_op(platform):
    for name in [*platform.RULES, *platform.COMPOSITES, *platform.OWN_KERNELS]:
        assert name.startswith("(") or internals.find_op(name) is not None


def test_no_decomposition_stands_in_for_a_cuda_kernel_unnoticed():
    """PyTorch gives a new device the composite kernel of an op even where CUDA has its own."""
    harmless = """
        all.dims all.dims_out any.dims any.dims_out addr.out linalg__powsum _chunk_cat _chunk_cat.out
        split_with_sizes_copy.out
    """  # Their temporaries are no larger than a reduced result, or no transformer calls them.
    source = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    with_both = set()
    for function in yaml.load(source.read_text(), yaml.CSafeLoader):
        keys = {key.strip() for keys in function.get("dispatch", {}) for key in keys.split(",")}
        if any(key.startswith("Composite") for key in keys) and ("CUDA" in keys or "structured_delegate" in function):
            with_both.add(function["func"].partition("(")[0])
    unhandled = with_both - set(cuda.OWN_KERNELS) - set(harmless.split())
    assert {name for name in unhandled if not name.startswith("_foreach_")} == set()  # Those allocate alike.
