"""Inductor's wrapper on the simulated GPU. One script asks everything, since importing the compiler is slow."""

import os

import pytest
from scripting import line_of, run_script

from memfit.core.storing import cache_folder
from memfit.core.units import MIB

pytestmark = pytest.mark.slow

QUESTIONS = """
    import json, torch, triton, triton.language as tl
    from torch import nn
    from torch.nn.attention.flex_attention import flex_attention

    answers, counters = {}, torch._dynamo.utils.counters

    def ask(question):
        try:
            answers[question.__name__] = question()
        except Exception as error:
            answers[question.__name__] = repr(error)

    def peak_mib(function, *inputs):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        function(*inputs)
        return round((torch.cuda.max_memory_allocated() - before) / 2**20)

    def weights(*shape, dtype=torch.float32):
        return nn.Parameter(torch.empty(shape, dtype=dtype, device="cuda"), requires_grad=False)

    torch.mm(weights(8, 8), weights(8, 8))  # cuBLAS takes its workspace.

    @ask
    def fusion():
        chain, x = lambda x: (x.sin() + x.cos()) * x.tanh(), weights(2**24)
        compiled = torch.compile(chain)
        return [peak_mib(each, x) for each in (chain, compiled, compiled)]

    @ask
    def values():
        @torch.compile(fullgraph=True)
        def count(ids, total, scores):
            total += (mask := ids != 0).sum()
            rows = torch.ones(mask.sum().item(), device="cuda").cumsum(0)
            return mask.sum(-1), rows, scores.topk(1).indices, torch.arange(3) + 1

        ids, total = torch.tensor([[1, 2, 0], [3, 0, 0]], device="cuda"), torch.ones((), dtype=int, device="cuda")
        results = count(ids, total, weights(3, 2))
        return [each.tolist() for each in (*results, total)]

    @ask
    def overwritten():
        known, unknown = torch.zeros(4, device="cuda"), weights(4)
        torch.compile(lambda: known.add_(unknown.sin()))()
        return known.tolist()

    @triton.jit
    def double(source, target, N: tl.constexpr):
        tl.store(target + tl.arange(0, N), 2 * tl.load(source + tl.arange(0, N)))

    @ask
    def own_kernel():
        @torch.compile(fullgraph=True)
        def doubled(x):
            double[(1,)](x, y := torch.empty_like(x), 4)
            return y + 1

        with torch.autocast("cuda"):
            return doubled(torch.arange(4, device="cuda")).tolist()

    @ask
    def flex():
        x, attend = weights(1, 8, 8192, 64), torch.compile(flex_attention, fullgraph=True)
        with torch.autocast("cuda", torch.bfloat16):
            return [str(attend(x, x, x).dtype), peak_mib(attend, x, x, x)]

    @ask
    def padding():
        left, right = weights(4096, 2048, dtype=torch.half), weights(2048, 4095, dtype=torch.half)
        peaks, hits = [], counters["aot_autograd"]["autograd_cache_hit"]
        for _ in range(2):
            torch.compiler.reset()
            compiled = torch.compile(lambda left, right: left @ right)
            peaks.append([peak_mib(compiled, left, right) for _ in range(2)])
        return [peaks, counters["aot_autograd"]["autograd_cache_hit"] - hits]

    @ask
    def convolutions():
        layers = nn.Sequential(nn.Conv2d(3, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3)).cuda()
        images = torch.ones(2, 3, 8, 8, device="cuda")
        return list(torch.autograd.grad(torch.compile(layers)(images).sum(), layers[0].weight)[0].shape)

    @ask
    def recomputed_random_op():
        from torch.utils.checkpoint import checkpoint

        attend = lambda x: torch.ops.aten._scaled_dot_product_flash_attention(x.sin(), x, x)[0].cos()
        compiled = torch.compile(lambda x: checkpoint(attend, x, use_reentrant=False), fullgraph=True)
        x = weights(1, 4, 128, 64, dtype=torch.bfloat16).requires_grad_()
        return list(torch.autograd.grad(compiled(x).sum(), x)[0].shape)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(8192, 64), nn.Linear(64, 8192, bias=False)

        def forward(self, ids):
            logits = self.head(self.embedding(ids))
            return logits.logsumexp(-1).mean()

    model = torch.compile(Net().cuda())
    optimizer = torch.optim.SGD(model.parameters())
    print(json.dumps(answers))
    for step in range(100):
        model(torch.zeros(8, 1024, dtype=torch.long, device="cuda")).backward()
        optimizer.step()
"""
FAILURE = """
    import torch
    from memfit.simulator.compiler import inductor

    inductor.origin_of.__code__ = inductor._lines.__wrapped__.__code__  # A fault of memfit's own.
    torch._dynamo.config.suppress_errors = True
    torch.compile(torch.nn.Linear(8, 8).cuda())(torch.ones(8, device="cuda")).sum().backward()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("compiling")


@pytest.fixture(scope="module")
def run(folder):
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patches:
        for name in ("CC", "CXX", "TRITON_PTXAS_PATH"):
            patches.setenv(name, os.devnull)
        patches.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "users-cache"))
        return run_script(folder, QUESTIONS, flags="--device a100-80gb")


def test_ops_are_fused_and_a_first_launch_flushes_the_l2_cache(run):
    assert run.printed()["fusion"] == [3 * 64, 64 + 40, 64]


def test_checkpointing_recomputes_a_random_op_from_a_generator_of_its_gpu(run):
    assert run.printed()["recomputed_random_op"] == [1, 4, 128, 64]


def test_results_are_known_or_guessed_as_in_eager_mode(run):
    assert run.printed()["values"] == [[2, 1], [1, 2, 3], [[0], [1], [0]], [1, 2, 3], 4]


def test_what_a_kernel_overwrites_is_not_read_as_it_was(run, folder):
    assert run.printed()["overwritten"] == [1] * 4
    assert any(line_of(folder, "known.tolist()") in each for each in run.result["assumptions"])


def test_a_triton_kernel_runs_in_a_graph(run):
    assert run.printed()["own_kernel"] == [1, 3, 5, 7]


def test_flex_attention_is_cast_and_makes_no_scores(run):
    dtype, peak_mib = run.printed()["flex"]
    assert dtype == "torch.bfloat16"
    assert 8 <= peak_mib <= 4 * 8 + 1  # The result, and at most a cast of each operand. Scores would take 2,048.


def test_a_cached_graph_counts_the_benchmark_of_its_padding_too(run):
    (new, cached), hits = run.printed()["padding"]
    operands, padded, result, flush = 16 + 16, 16, 32, 40
    assert new == cached == [operands + padded + result + flush, padded + result]
    assert hits == 1
    assert {each["code"] for each in run.result["findings"]} == {"compile-timed-choice", "convolution-workspace"}


def test_convolutions_are_laid_out_as_inductor_expects(run):
    assert run.printed()["convolutions"] == [128, 3, 3, 3]


def test_the_cache_is_memfits_own(run, folder):
    assert any((cache_folder() / "compiled" / "aotautograd").iterdir())
    assert not (folder / "users-cache").exists()
    assert not run.script["withheld"]


def test_a_compiled_model_has_labels_and_a_step_time(run, folder):
    assert run.result["verdict"] == "fits"
    assert run.result["step_seconds"] > 0
    assert run.result["bytes_by_kind"]["logits"] >= 256 * MIB
    assert run.result["bytes_by_module"]["head"] >= 256 * MIB
    assert any(line_of(folder, "logits = self.head") in line for line in run.result["bytes_by_line"])


def test_a_fault_of_memfit_never_falls_back_to_eager_mode(tmp_path):
    run = run_script(tmp_path, FAILURE)
    assert run.result is None
    assert "memfit cannot compile" in run.output
