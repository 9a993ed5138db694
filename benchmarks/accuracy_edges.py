"""QLoRA at the largest batch that ran on a T4 and at the first that did not, and what older loading does to it."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from page_markdown import Blocks, mib, prose, signed, table
from reference_runs import DATA

import memfit
from memfit.api.request import Request
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.catalogue import find_device
from memfit.core.trace import Trace
from memfit.core.units import MIB
from memfit.estimation.verdict import judge
from memfit.process.worker import call_simulator

EDGES = DATA / "measurements" / "edges.json"
LEADS = 1, 1.25, 1.5
"""How many weights the loader's threads have read for each one that has been quantized."""


@dataclass(frozen=True)
class Edge:
    model: str
    options: dict[str, Any]
    ran: int
    failed: int
    measured_bytes: int

    def forecasts(self) -> list[memfit.Forecast]:
        return memfit.estimate(self.model, "t4", batch=[self.ran, self.failed], **self.options)


def load_edges() -> list[Edge]:
    """The rows whose failure is adjacent, and whose architecture is among the reference configs."""
    edges = []
    for row in json.loads(EDGES.read_text())["runs"]:
        name = row["model"].replace("-Coder", "").removesuffix("-Instruct").replace("/", "--")
        folder, job = DATA / "configs" / name, row["job"]
        if row["tier"] == "exact" and row["adjacent"] and "T4" in row["gpu"] and folder.exists():
            lora = {"lora": job["lora"]["r"], "lora_targets": job["lora"]["target_modules"], "quantize": "nf4"}
            loop = {"padding": "none", "keep_outputs": True, "max_grad_norm": 0, "optimizer_impl": "foreach"}
            step = {"seq": job["seq"], "precision": "fp16", "attention": "efficient", "checkpointing": True}
            measured_bytes = int(row["measured"][0]["value"] * MIB)
            edges.append(Edge(str(folder), lora | loop | step, row["ran"], row["failed"], measured_bytes))
    return edges


def loaded_ahead(trace: Trace, lead: float) -> Trace:
    """As transformers 5.0 loads, with peft 0.19, which does not empty the cache after its cast."""
    events, allocations = trace.steps[0], trace.allocations
    cast = next(n for n, event in enumerate(events) if event >= 0 and "prepare_model" in allocations[event].site.line)
    weights = [event for event in events[2:cast] if event >= 0 and allocations[event].dtype == "float16"]
    places, order, read = {event: n for n, event in enumerate(weights, start=1)}, [], 0
    for event in events:
        if event in places:
            reach = int(lead * places[event])
            order, read = order + weights[read:reach], reach
        else:
            order.append(event)
    return dataclasses.replace(trace, steps=(tuple(order), *trace.steps[1:]), cache_emptied_before=frozenset())


def _with_older_loading(edge: Edge, batch: int) -> list[int | None]:
    """The whole device's peak for each lead, or None where it runs out."""
    request, card = Request.read(edge.model, edge.options | {"batch": batch}), find_device("t4")
    run = call_simulator(
        "memfit.estimation.estimator:simulate_job", request.source, request.job, *request.recipes, card
    )
    replays = (judge(loaded_ahead(run.trace, lead), card, AllocatorSettings()).on_card for lead in LEADS)
    return [None if each.out_of_memory else each.peak_reserved_bytes + card.context_bytes for each in replays]


def _row(edge: Edge) -> tuple[object, ...]:
    ran, failed = edge.forecasts()
    older = " / ".join(mib(size) if size else "OOM" for size in _with_older_loading(edge, edge.ran))
    return (
        edge.model.rpartition("--")[2],
        f"{edge.ran}: {ran.verdict}",
        mib(edge.measured_bytes),
        mib(ran.peak_device_bytes),
        signed(ran.peak_device_bytes / edge.measured_bytes - 1),
        mib(ran.margin_bytes),
        older,
        f"{edge.failed}: {failed.verdict}",
        f"{_with_older_loading(edge, edge.failed).count(None)} of {len(LEADS)}",
    )


def edges_section() -> Blocks:
    yield "## QLoRA at the edge of a T4"
    yield prose("""
        [fitcheck](#sources) also recorded the largest batch that ran and the first that ran out, at 1,024 tokens. Those
        runs used transformers 5.0.0 and peft 0.19.1, which [load differently](../estimate/quantization.md#loading):
        threads put 16-bit weights on the card ahead of the quantizer, and the cache is not emptied after the cast. The
        predictions are for the installed releases. Sizes are the whole device's, in MiB.
    """)
    yield table(
        "Model | Batch that ran | Measured > | Predicted > | Error > | Margin > | Older loading > "
        "| Batch that ran out | Older loading runs out >",
        map(_row, load_edges()),
    )
    yield prose(f"""
        *Older loading* replays the same trace with the cache kept, and with the threads having read
        {" / ".join(map(str, LEADS))} weights for each one quantized. The real lead depends on timing and was not
        recorded, so this shows that the loader can account for the gap, and is no measure of accuracy. The margin for
        quantized loading was chosen with these runs in view.
    """)
