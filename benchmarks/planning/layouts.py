"""Whether pruning loses the best layout: plans for several GPUs beside a full simulation of every layout."""

from every_layout import compare

from benchmarks.running import Lines, Options, table, target
from memfit.reports.flags import recipe_flags

_MODEL, _JOB = "llama-3.2-1b", {"set": {"num_hidden_layers": 6, "vocab_size": 8192}, "devices": 4, "global_batch": 4}
_CASES = {
    "NVLink": ("a100-40gb", {"seq": 2048, "precision": "bf16"}),
    "PCIe, little memory": ("a10", {"seq": 1024, "precision": "amp-bf16", "memory": "7GiB"}),
    "two machines": ("a100-40gb", {"seq": 1024, "precision": "bf16", "links": {"node_devices": 2}}),
    "two long sequences": ("a10", {"seq": 16384, "precision": "bf16", "global_batch": 2, "memory": "10GiB"}),
}


def run(options: Options) -> Lines:
    found = {name: compare(_MODEL, card, **_JOB | job) for name, (card, job) in options.some(_CASES.items())}
    rows = (
        (name, len(each.forecasts), len(each.broken_bounds), f"{each.regret:.3f}", recipe_flags(each.plan.recipe))
        for name, each in found.items()
    )
    yield from table(f"{_MODEL}, cut down", "case | layouts | broken bounds | time over the best | plan", rows)
    yield target("The worst plan's time over the best", max(each.regret for each in found.values()), at_most=1.05)
