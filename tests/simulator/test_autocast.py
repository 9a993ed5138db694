import pytest
import torch
import torch.nn.functional as F
from simulating import SIM, on, simulated_changes, unknown
from torch._subclasses.fake_tensor import FakeTensorMode

from memfit.simulator import autocast

pytestmark = pytest.mark.simulates

OPS = {
    "linear": lambda x, w: F.linear(x, w),
    "einsum": lambda x, w: torch.einsum("ij,kj->ik", x, w),
    "softmax": lambda x, w: x.softmax(-1),
    "softmax with a dtype": lambda x, w: x.softmax(-1, dtype=x.dtype),
    "sum": lambda x, w: x.sum(),
    "sum over a dimension": lambda x, w: x.sum(0),
    "mean": lambda x, w: x.mean(),
    "pow": lambda x, w: x.pow(2),
    "norm": lambda x, w: x.norm(),
    "layer_norm": lambda x, w: F.layer_norm(x, (8,)),
    "gelu": lambda x, w: F.gelu(x),
    "addcmul": lambda x, w: x.addcmul(x, w),
    "mse_loss": lambda x, w: F.mse_loss(x, x),
}


@pytest.mark.parametrize(("key", "ours"), [("AutocastCUDA", autocast.CUDA), ("AutocastCPU", autocast.CPU)])
def test_the_lists_are_pytorchs(key, ours):
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    theirs = {name[6:] for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}
    # The first only raises, the second is cuDNN's own entry point, and named tensors have left PyTorch.
    ignored = {"binary_cross_entropy", "_cudnn_rnn"} | {name for name in theirs if "name" in name.lower()}
    assert set(ours) - ignored == theirs - ignored


@pytest.mark.parametrize("name", OPS)
def test_results_have_the_dtype_that_cuda_gives_them(name):
    with FakeTensorMode():
        operands = torch.empty(8, 8, device="cuda", dtype=torch.float16), torch.empty(8, 8, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            expected = OPS[name](*operands).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
    with on("t4"), torch.autocast(SIM, torch.float16):
        assert OPS[name](unknown(8, 8, dtype=torch.float16), unknown(8, 8)).dtype == expected


def test_a_weight_is_cast_once_per_block_and_keeps_its_gradient():
    with on("t4") as simulation:
        weight, x = unknown(32, 8, requires_grad=True), unknown(1, 8, dtype=torch.float16)
        with simulated_changes(simulation) as changes, torch.autocast(SIM, torch.float16):
            with torch.no_grad():
                F.linear(x, weight)
            output = F.linear(x, weight)
        output.sum().backward()
        assert weight.grad.dtype == torch.float32
    assert (changes.count(512), changes.count(-512)) == (1, 1)
