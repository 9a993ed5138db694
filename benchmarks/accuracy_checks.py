"""The accuracy page's remaining sections: verdicts, snapshots, the margin, and the method with its sources."""

import json
import math
import re
from importlib.metadata import version

import snapshots
from accuracy_margin import CONTEXT_DOUBT, Evidence, context_comparison
from page_markdown import Blocks, bullets, mib, prose, signed, table
from reference_results import LED_LOG_ALLOCATED_BYTES, Result
from reference_runs import Run

from memfit.core.catalogue import devices, find_device
from memfit.core.forecast import Forecast
from memfit.core.units import GIB
from memfit.estimation.verdict import MARGIN_SHARE, MIN_GPU_MARGIN_BYTES, margin_bytes

_PACKAGES = ("memfit", "torch", "transformers", "peft", "bitsandbytes")
_EXAMPLE_CARDS = ("t4", "rtx-4090", "a100-40gb", "h100-80gb")


def verdicts(results: list[Result], led: Forecast) -> Blocks:
    wrong = [f"{result.run.id} ({result.forecast.verdict})" for result in results if result.verdict_is_wrong]
    failed = [result for result in results if result.run.ran_out_of_memory]
    fullest = max((_share_of_card(result) for result in results if result not in failed), default=0)
    yield "## Verdicts"
    yield prose(f"""
        Wrong verdicts: {", ".join(wrong) or "none"}. This is weak evidence about jobs at the very edge of a card. Only
        {len(failed)} runs ran out of memory, and the nearest of them is predicted to allocate
        {min(map(_share_of_card, failed)):.0%} of its card. The fullest run that fitted is predicted to allocate
        {fullest:.0%}.
    """)
    outcome = f"says `{led.verdict}`, which is wrong"
    if failure := led.out_of_memory:
        outcome = f"""says `{led.verdict}`, failing in `{failure.site.module}` with {failure.allocated_bytes / GIB:.2f}
            GiB allocated ({signed(failure.allocated_bytes / LED_LOG_ALLOCATED_BYTES - 1)}). The request that fails
            is {mib(failure.requested_bytes)} MiB, where the log's is 578"""
    yield prose(f"""
        A public log (GitHub gist e1c637860acbd66280429fe1f99d4071) shows LED-large, at batch 2 and 6,144 tokens in
        `amp-fp16`, running out of memory on a 16 GB card in the encoder's attention, with
        {LED_LOG_ALLOCATED_BYTES / GIB:.2f} GiB allocated. For a P100 and one global token, memfit {outcome}.
    """)


def _share_of_card(result: Result) -> float:
    return result.forecast.peak_allocated_bytes / result.forecast.device.usable_bytes


def allocator_snapshots() -> Blocks:
    index = json.loads((snapshots.SNAPSHOTS / "index.json").read_text())
    yield "## The allocator on real snapshots"
    yield prose("""
        `python benchmarks/snapshots.py` feeds the requests in real `torch.cuda.memory` snapshots to the
        [allocator model](../architecture/allocator.md). It counts the requests that get the address they got
        on the GPU, and those
        after which as much is reserved. The model is told the address of each new segment. Sizes are in MiB.
    """)
    yield table(
        "Snapshot | Source | Reserved at start > | Requests > | Same address > | Same reserved > "
        "| Peak: measured > | predicted > | error >",
        (
            (
                row.name,
                _credit(entry["source"]),
                mib(row.start_reserved_bytes),
                *(f"{count:,}" for count in (row.requests, row.same_address, row.same_reserved)),
                mib(row.measured_peak_bytes),
                mib(row.predicted_peak_bytes),
                signed(row.error),
            )
            for row, entry in zip(snapshots.compare_all(), index, strict=True)
        ),
    )


def margin(results: list[Result]) -> Blocks:
    evidence = Evidence.of(results)
    uncovered = sum(margin_bytes(device) < evidence.needed_bytes(device) for device in devices())
    coverage = f"falls short on {uncovered} of the {len(devices())} cards" if uncovered else "covers it on every card"
    yield "## The margin for `tight`"
    yield prose(f"""
        A job is `tight` when it leaves less than {MARGIN_SHARE:.0%} of the card free, or less than
        {mib(MIN_GPU_MARGIN_BYTES)} MiB, or when the allocator has to empty its cache to go on. The margin has to cover
        two errors.
    """)
    yield bullets(
        f"""**Reserved memory.** The worst under-prediction among the current, expressible runs is
        {evidence.shortfall:.2%} ({evidence.lowest.run.id}).""",
        f"""**The context**, which lies outside the allocator. Many of the catalogue's figures were seen in inference
        and raised by up to {CONTEXT_DOUBT:.0%} for training, so {CONTEXT_DOUBT:.0%} of the context is allowed. This is
        a judgement. The runs below stay within it on current libraries, but they are also the source of those cards'
        figures.""",
    )
    yield table("Card | Tier | Runs > | Context, MiB: measured > | catalogue >", _context_rows(results))
    yield prose(f"""
        Together the two call for up to {evidence.needed_share:.1%} of a card, or
        {math.ceil(100 * evidence.needed_share)}% rounded up. The margin {coverage} in the catalogue.
    """)
    yield table(
        "Card | Needed, MiB > | Margin, MiB >",
        (
            (card.name, mib(evidence.needed_bytes(card)), mib(margin_bytes(card)))
            for card in map(find_device, _EXAMPLE_CARDS)
        ),
    )
    yield prose("""
        [Findings](../verdicts.md#the-margin) widen it further. It does not cover older libraries, other processes on
        the card, or a loop that the flags given do not describe. Holding each output into the next step, for one,
        needs `--keep-previous-output`.
    """)


def _context_rows(results: list[Result]) -> list[tuple[object, ...]]:
    seen: dict[tuple[str, str], list[int]] = {}
    for result in results:
        if context := context_comparison(result.run):
            seen.setdefault((result.run.card, result.run.tier), []).append(context.measured_bytes)
    return [
        (
            card,
            tier,
            len(sizes),
            " to ".join(dict.fromkeys(map(mib, (min(sizes), max(sizes))))),
            mib(find_device(card).context_bytes),
        )
        for (card, tier), sizes in seen.items()
    ]


def method(runs: list[Run]) -> Blocks:
    yield "## Method"
    yield prose(f"""
        Each run is one call of `memfit.estimate`, on the model's config and the run's card, with the flags that the
        rules derive from its description. No run is left out for its error. *Current* runs used transformers 5;
        *older* ones used earlier or unknown versions. Some sources round their figures, to 0.01 GiB at the coarsest.
        Most configs were retyped from public copies. The predictions were made with
        {", ".join(f"{package} {version(package)}" for package in _PACKAGES)}. The runs' descriptions and the snapshots
        are not part of this repository: the script reads them from `../shared/data`, and takes further files of runs
        as arguments.
    """)
    yield "### What was in view"
    yield "Agreement with a run that was in view while the rules were written is weaker evidence."
    yield bullets(
        """The kernel rules were written from PyTorch's source with the `fitcheck-*` runs in view. Replaying both
        orders of equal free blocks was adopted after seeing the eager ones. The softmax rules came from an earlier
        experiment on those runs. The `fitcheck-nf4-*` runs count as in view for the loading of 4-bit weights.""",
        "The snapshots were in view for the allocator.",
        """Some of the catalogue's context figures came from these runs' notes and sources: those of the T4, the A100,
        the RTX A6000 and the H200.""",
        "The other runs were first compared afterwards. The margin is derived from the errors on this page.",
    )
    yield "### Sources"
    by_source: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        by_source.setdefault((run.id.partition("-")[0], _credit(run.source)), []).append(run)
    yield table(
        "Runs | Count > | Measured by | GPU | torch | transformers",
        (
            (
                f"`{prefix}-*`",
                len(members),
                credit,
                *(
                    ", ".join(dict.fromkeys(getattr(run, name) or "not recorded" for run in members))
                    for name in ("gpu", "torch", "transformers")
                ),
            )
            for (prefix, credit), members in by_source.items()
        ),
    )


def _credit(source: str) -> str:
    if found := re.match(r"github\.com/([\w.-]+/[\w.-]+)@(\w+)", source):
        return f"[{found[1]}](https://github.com/{found[1]}/tree/{found[2]})"
    return source
