"""Put the findings about an incident together as a Diagnosis."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memfit.core.diagnosis import Cause, Confidence, Diagnosis, Stage
from memfit.core.units import GIB, MIB, format_bytes
from memfit.diagnosis.incident import Incident
from memfit.diagnosis.messages import Figures
from memfit.diagnosis.stacks import Site, asking, rows, site_of

# JOINED: The usual suspects: the causes that the place of a failure suggests, when its figures show nothing odd.

# A request's share of the card.
_LAST_STRAW, _FAIR_REQUEST, _BIG_REQUEST = 0.005, 0.02, 0.04
USUAL_CARD_BYTES = 24 * GIB
_LATE_STEPS = 20
_SETTLED_AT_ONCE: tuple[Cause, ...] = "weights", "optimizer-state"


@dataclass(frozen=True)
class Finding:
    causes: tuple[Cause, ...]
    confidence: Confidence
    evidence: str
    remedy: str = ""
    """In place of the cause's usual ones."""
    decided_by: str = ""
    is_aside: bool = False
    """It only adds a candidate."""


_BY_PHASE: dict[Stage, Finding] = {
    "load": Finding(("weights",), "high", "It failed while the model was being put on the device, before any batch."),
    "optimizer": Finding(("optimizer-state",), "high", "By the time of the update, no activations are held."),
    "checkpoint": Finding(
        ("weights", "optimizer-state", "other-process"),
        "low",
        "A checkpoint is read onto the device that it was saved from, beside the model that is already there.",
        "Give torch.load map_location='cpu', and delete the checkpoint once it has been applied.",
    ),
    "forward": Finding(("activations", "weights", "leak"), "low", "The forward pass keeps activations for backward."),
    "loss": Finding(("activations", "logits", "leak"), "low", "At the loss, all of forward's activations are held."),
    "backward": Finding(
        ("activations", "optimizer-state", "leak"), "low", "Backward adds gradients while activations are still held."
    ),
    "eval": Finding(
        ("activations", "eval-accumulation", "leak"),
        "low",
        "Evaluation may use a larger batch, pile up its outputs, or run without torch.no_grad().",
    ),
    "unknown": Finding(
        ("activations", "weights", "optimizer-state", "leak"),
        "low",
        "Nothing shows which part of the run failed.",
        decided_by="The traceback above the message.",
    ),
}


def site_in(incident: Incident) -> Site | None:
    return site_of(incident.frames, incident.phase, incident.wording.is_outside_allocator)


def share_of_card(size_bytes: int, figures: Figures) -> float:
    return size_bytes / (figures.capacity or max(figures.reserved or figures.allocated or 0, USUAL_CARD_BYTES))


def by_site(incident: Incident) -> Finding | None:
    site, figures = site_in(incident), incident.figures
    if site is None or incident.wording.causes:
        return None
    finding = Finding(tuple(site.causes), site.confidence, site.says, site.remedy)
    if not site.by_size:
        return finding
    share = share_of_card(figures.requested or 0, figures)
    if incident.phase == "eval" and finding.causes[0] == "logits":  # They may only be what tops the pile up.
        return replace(finding, causes=("logits", "eval-accumulation"), confidence="low")
    if share >= _BIG_REQUEST:
        return finding
    if figures.requested is None or share >= _LAST_STRAW:
        return replace(finding, confidence="medium" if share >= _FAIR_REQUEST else "low")
    evidence = f"{site.says} But the request is small, so it may be only the last straw."
    return Finding(finding.causes[::-1], "low", evidence)


def by_phase(incident: Incident) -> Finding:
    finding, figures, progress = _BY_PHASE[incident.phase], incident.figures, incident.progress
    if finding.confidence != "low":
        if incident.wording.is_outside_allocator:  # The first use of a card that is already full fails in this way.
            return replace(finding, causes=(finding.causes[0], "other-process"), confidence="low")
        return finding
    is_in_a_function = any(frame.path and frame.function != "<module>" for frame in incident.frames)
    if is_in_a_function:  # The traceback is there already, so it cannot be what is missing.
        finding = replace(finding, decided_by="")
    causes, share = finding.causes, share_of_card(figures.requested or 0, figures)
    if share >= _BIG_REQUEST and site_in(incident) is None and not incident.wording.is_whole_program:
        piles: tuple[Cause, ...] = ("eval-accumulation",) if incident.phase == "unknown" else ()
        is_joining = incident.phase == "eval" and not any("forward" in frame.function for frame in incident.frames)
        causes = (
            ("eval-accumulation", *causes) if is_joining else (causes[0], "logits", "attention", *piles, *causes[1:])
        )
    if incident.phase in ("eval", "checkpoint"):
        return replace(finding, causes=causes)
    if (progress.steps or 0) >= _LATE_STEPS or progress.epochs >= 2:
        evidence = "Many steps had run, so the usual batch fits: this one was longer, or memory had been growing."
        late: tuple[Cause, ...] = ("leak", "activations") if 0 < share < _LAST_STRAW else ("activations", "leak")
        return Finding(late + tuple(each for each in causes if each not in _SETTLED_AT_ONCE), "low", evidence)
    if progress.steps == 0 and incident.phase in ("forward", "loss", "backward"):
        evidence = f"{finding.evidence} The log shows no finished step, so nothing has had time to leak."
        is_sure = incident.phase == "forward" and share >= _FAIR_REQUEST and not progress.epochs
        return Finding(tuple(each for each in causes if each != "leak"), "medium" if is_sure else "low", evidence)
    is_unbroken = figures.stranded is not None and figures.stranded < (figures.allocated or 0) / 1000
    if incident.phase == "unknown" and is_unbroken and not is_in_a_function and share < _BIG_REQUEST:
        evidence = "Reserved equals allocated, so almost nothing had been freed yet, as while a model loads."
        return replace(finding, causes=("weights", *causes), evidence=evidence)
    return replace(finding, causes=causes)


_PHASES: dict[Stage, str] = {
    "load": " while loading the model",
    "forward": " in the forward pass",
    "loss": " in the loss",
    "backward": " in the backward pass",
    "optimizer": " in the optimizer",
    "eval": " in evaluation",
    "checkpoint": " while saving or loading a checkpoint",
}
_HAVE_THE_SETTING = "cuda", "rocm", "xpu"
_MONITORS = {"rocm": "rocm-smi", "xpu": "xpu-smi", "npu": "npu-smi", "hpu": "hl-smi"}


def diagnose(incident: Incident, found: Sequence[Finding] | None = None) -> Diagnosis:
    found, figures, wording = found or findings(incident), incident.figures, incident.wording
    site = site_in(incident)
    fields = conclusion(found, failed_in(incident.phase))
    if site and not wording.causes and site.causes[0] == fields["cause"]:
        fields["evidence"] = _distinct([site.says, *fields["evidence"]])
        usual = () if site.is_only_remedy else rows("causes.toml")[fields["cause"]]["remedies"]
        fields["remedies"] = _distinct([site.remedy, *usual]) or fields["remedies"]
    fields["evidence"] = _distinct([*fields["evidence"], wording.says, *_oddities(incident)])
    if incident.phase == "eval" and fields["cause"] in ("activations", "logits"):
        fields["remedies"] = tuple(rows("causes.toml")[fields["cause"]]["remedies_in_eval"])
    if monitor := _MONITORS.get(wording.backend):
        fields["remedies"] = tuple(each.replace("nvidia-smi", monitor) for each in fields["remedies"])
        fields["deciding_fact"] = fields["deciding_fact"] and fields["deciding_fact"].replace("nvidia-smi", monitor)
    helps, hint = _allocator_hint(incident, fields["cause"], fields["confidence"])
    return Diagnosis(
        backend=wording.backend,
        requested_bytes=figures.requested,
        capacity_bytes=figures.capacity,
        allocated_bytes=figures.allocated,
        reserved_bytes=figures.reserved,
        free_bytes=figures.free,
        phase=incident.phase,
        allocator_hint_helps=helps,
        allocator_hint=hint,
        where=str(asking(incident.frames)[0]) if incident.frames and wording.backend != "host" else None,
        settings=incident.settings,
        notes=incident.notes,
        **fields,
    )


def conclusion(found: Sequence[Finding], opening: str) -> dict[str, Any]:
    """The fields of a Diagnosis that follow from its findings."""
    first, table = found[0], rows("causes.toml")
    candidates = tuple(dict.fromkeys(cause for finding in found for cause in finding.causes))
    titles = [table[cause]["title"] for cause in candidates]
    if first.confidence == "low":
        verdict = f"The cause cannot be told from this alone. The likeliest is {titles[0]}."
    else:
        verdict = f"The cause is {'probably ' * (first.confidence == 'medium')}{titles[0]}."
    is_open = len(candidates) > 1 and first.confidence != "high"
    return {
        "cause": candidates[0],
        "confidence": first.confidence,
        "candidates": candidates if is_open else candidates[:1],
        "summary": f"{opening} {verdict}".strip(),
        "deciding_fact": (first.decided_by or table[_to_test(candidates)]["decided_by"]) if is_open else None,
        "evidence": _distinct([finding.evidence for finding in found if is_open or finding is first]),
        "remedies": (first.remedy,) if first.remedy else tuple(table[candidates[0]]["remedies"]),
    }


def failed_in(phase: Stage) -> str:
    return f"It failed{_PHASES[phase]}." if phase in _PHASES else ""


def _to_test(candidates: Sequence[Cause]) -> Cause:
    """A smaller batch puts off a failure of any cause, so it tells the least."""
    return candidates[1] if candidates[0] == "activations" else candidates[0]


def _oddities(incident: Incident) -> Iterator[str]:
    figures = incident.figures
    if figures.capacity and (figures.allocated or 0) > 1.02 * figures.capacity and incident.wording.backend == "cuda":
        yield "More is allocated than the card has: on Windows the driver had already spilled into RAM, which is slow."


def _allocator_hint(incident: Incident, cause: Cause, confidence: Confidence) -> tuple[bool | None, str | None]:
    figures = incident.figures
    if incident.wording.backend == "mps" and figures.capacity:
        return False, "PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 frees nothing: it lifts the limit, and the Mac then swaps."
    if incident.wording.backend not in _HAVE_THE_SETTING or figures.stranded is None or figures.requested is None:
        return None, None
    if cause == "not-device-memory" and (figures.free or 0) >= figures.requested:
        return None, None
    unused = f"{format_bytes(figures.stranded)} is reserved but unused"
    if incident.settings.get("alloc_conf"):
        return False, "PyTorch's hint will not help: expandable_segments is on already, and the hint prints regardless."
    if incident.lacks_expandable_segments:
        return (
            False,
            "expandable_segments is not supported on this platform. max_split_size_mb:128 is the other setting.",
        )
    if figures.stranded + (figures.free or 0) < figures.requested:
        return False, f"Allocator settings will not help: {unused}, and all of it would not serve the request."
    if cause == "fragmentation":
        return True, f"PyTorch's hint applies here: {unused}, which expandable segments can hand out."
    goes_on_rising = cause in ("other-process", "leak", "eval-accumulation") or incident.phase in ("load", "forward")
    if goes_on_rising and confidence != "low":
        return False, f"It is not fragmentation. Only {unused}, so allocator settings would just put the failure off."
    return None, f"Allocator settings could serve this one request, since {unused}. The step may go on to need more."


def _distinct(texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, texts)))


# JOINED: The rules that lead from an incident to a cause. Each may return a finding, and they are tried in order.
#
# The figures come before the stack: on a card that something else has filled, any line may be the one that fails.

# Shares of the card. Below the first, a holder is not worth naming; from the last, it explains the failure alone.
_SMALL, _NOTABLE, _LARGE, _DECISIVE = 0.03, 0.1, 0.2, 0.35
_CONTEXT_BYTES = 1536 * MIB  # Before CUDA 11.7 a context loaded every kernel at once.
_ABSURD_BYTES = 1024 * GIB


def findings(incident: Incident) -> list[Finding]:
    """The one that decides is first. The others add candidates and evidence."""
    found = [finding for rule in _RULES if (finding := rule(incident))]
    decisive = next((finding for finding in found if finding.confidence != "low"), None)
    if decisive is None:
        return sorted(found, key=lambda finding: finding.is_aside)
    return [decisive, *(each for each in found if each is not decisive and each.confidence != "low")]


def others_bytes(figures: Figures) -> int:
    """Of the card, what is neither free, nor in this process's allocator, nor its context."""
    held = figures.allocated if figures.reserved is None else figures.reserved
    if figures.capacity is None or figures.free is None or held is None:
        return 0
    # From a container, this process is listed by its number like any other, and its own figure may be zero.
    own = min((size for size in (figures.own or 0, *figures.processes) if size >= held), default=held + _CONTEXT_BYTES)
    return max(figures.capacity - figures.free - min(own, held + _CONTEXT_BYTES), 0)


def _bad_index(incident: Incident) -> Finding | None:
    if not (incident.has_bad_index and incident.wording.is_outside_allocator):
        return None
    evidence = "A kernel's assertion failed on an index that is out of range. Every later CUDA call then fails."
    remedy = "Check token ids and positions against the embeddings' rows, and labels against the classes."
    return Finding(("not-device-memory",), "high", evidence, remedy)


def _overflow(incident: Incident) -> Finding | None:
    if incident.figures.more_than is None:
        return None
    evidence = "The request is above an exabyte: a size overflowed, is negative, or came from a collective that failed."
    return Finding(("shape-bug",), "high", evidence)


def _absurd_request(incident: Incident) -> Finding | None:
    figures, wording, site = incident.figures, incident.wording, site_in(incident)
    if figures.requested is None or wording.is_whole_program or "not-device-memory" in wording.causes:
        return None
    times = figures.requested / figures.capacity if figures.capacity else 0
    evidence = f"One tensor of {format_bytes(figures.requested)} was asked for"
    evidence += f", {times:,.1f} times the whole device." if times else "."
    is_explained = site is not None and site.by_size  # Attention over a long input really does need terabytes.
    if figures.requested >= _ABSURD_BYTES * (16 if is_explained else 1):
        return Finding(("shape-bug",), "high", evidence)
    if not (is_explained or times or wording.is_one_tensor) and figures.requested > 4 * USUAL_CARD_BYTES:
        return Finding(("shape-bug",), "low", evidence, is_aside=True)
    if is_explained or not (times > 1 or wording.is_one_tensor):
        return None
    if times > 4:
        return Finding(("shape-bug", "attention"), "medium" if times > 10 else "low", evidence)
    return Finding(("activations", "attention", "logits", "shape-bug"), "low", evidence)


def _by_wording(incident: Incident) -> Finding | None:
    wording = incident.wording
    if not wording.causes:
        return None
    finding = Finding(tuple(wording.causes), wording.confidence, wording.says, wording.remedy, wording.decided_by)
    if finding.causes == ("host-memory",) and (incident.figures.requested or 0) >= USUAL_CARD_BYTES:
        fact = "The shapes that go into the line that fails: few jobs mean to make one array of that size."
        return Finding(("host-memory", "shape-bug", "attention"), "medium", wording.says, decided_by=fact)
    return finding


def _capped(incident: Incident) -> Finding | None:
    figures = incident.figures
    if not (figures.allowed and figures.capacity and figures.requested and figures.free):
        return None
    if figures.allowed > (1 - _SMALL) * figures.capacity or figures.free < figures.requested:
        return None
    evidence = f"The card had room, but a memory fraction allows this process only {format_bytes(figures.allowed)}."
    remedy = "Raise or remove torch.cuda.set_per_process_memory_fraction."
    return Finding(("not-device-memory", "activations"), "medium", evidence, remedy)


def _other_process(incident: Incident) -> Finding | None:
    figures = incident.figures
    others = others_bytes(figures)
    share, count = share_of_card(others, figures), len(figures.processes) + (figures.own is not None)
    if share < _SMALL or _refused_with_room(incident):
        return None
    is_inside = (figures.own or 0) - (figures.reserved or 0) > others
    holder = "another library in this process" if is_inside else "other processes"
    listed = f" The message lists {count} processes." * (count > 1)
    evidence = f"About {format_bytes(others)} ({share:.0%} of the card) is held outside PyTorch, by {holder}.{listed}"
    would_fit = others + (figures.free or 0) + (figures.stranded or 0) >= (figures.requested or 0)
    if would_fit and share >= (_NOTABLE if count > 1 and not is_inside else _LARGE):
        is_plain = share >= _DECISIVE and not is_inside
        return Finding(("other-process",), "high" if is_plain else "medium", evidence)
    return Finding(("other-process",), "low", evidence, is_aside=True)


def _small_card(incident: Incident) -> Finding | None:
    """The allowance for a context is most of a small card, and would hide any other holder."""
    figures = incident.figures
    if not figures.capacity or figures.free is None or figures.reserved is None or figures.own or figures.processes:
        return None
    outside = figures.capacity - figures.free - figures.reserved
    if outside < figures.capacity / 2 or outside + figures.free < (figures.requested or 0):
        return None
    evidence = f"{format_bytes(outside)} of the card is outside PyTorch: its context, the desktop or other processes."
    return Finding(("other-process",), "low", evidence)


def _unseen_holder(incident: Incident) -> Finding | None:
    wording = incident.wording
    is_cut = wording.figures == "caching" and incident.figures.capacity is None
    if wording.causes or not (wording.is_outside_allocator or is_cut):
        return None
    evidence = (
        f"With no {'capacity' if is_cut else 'figures'}, nothing shows that it was this job that filled the card."
    )
    return Finding(("other-process",), "low", evidence, is_aside=True)


def _held_by_metal(incident: Incident) -> Finding | None:
    figures = incident.figures
    if not figures.outside or figures.outside < (figures.allocated or 0):
        return None
    evidence = f"Metal itself holds {format_bytes(figures.outside)}, which is more than the tensors."
    remedy = (
        "Pad batches to a few fixed lengths, since Metal keeps a graph for each shape. Call torch.mps.empty_cache()."
    )
    fact = "Whether torch.mps.driver_allocated_memory() rises from step to step."
    return Finding(("other-process", "leak", "activations"), "low", evidence, remedy, fact)


def _refused_with_room(incident: Incident) -> Finding | None:
    figures = incident.figures
    if figures.requested is None:
        return None
    request = format_bytes(figures.requested)
    if incident.wording.backend == "xla" and (figures.free or 0) > figures.requested:
        evidence = f"{format_bytes(figures.free or 0)} is free, but not {request} of it in one piece."
        remedy = "Keep shapes fixed, so that one program is compiled, and free large tensors before it is loaded."
        return Finding(("fragmentation",), "high" if figures.reservable is not None else "medium", evidence, remedy)
    room = figures.free
    if room is None and figures.capacity and figures.reserved is not None:
        room = figures.capacity - figures.reserved
    if room is None or room < 1.2 * figures.requested or share_of_card(room - figures.requested, figures) < _NOTABLE:
        return None
    evidence = (
        f"{request} was refused with {format_bytes(room)} to spare. Drivers do that under WSL and Windows when RAM "
        "is short, and some limit the size of one allocation."
    )
    fact = "Whether one allocation of that size succeeds in a fresh process, with nothing else on the card."
    return Finding(("not-device-memory", "other-process", "host-memory"), "low", evidence, decided_by=fact)


def _fragmentation(incident: Incident) -> Finding | None:
    figures = incident.figures
    stranded = figures.stranded or 0
    share = share_of_card(stranded, figures)
    if share < _SMALL or stranded + (figures.free or 0) < (figures.requested or 0):
        return None
    evidence = f"{format_bytes(stranded)} ({share:.0%} of the card) is reserved but unused, in pieces too small for it."
    usual = by_site(incident) or by_phase(incident)
    if share >= _LARGE and stranded < (figures.requested or 0):
        evidence += " The request is larger than all of those together, so its own size counts as much."
        return Finding(("fragmentation", usual.causes[0]), "low", evidence)
    if share >= _DECISIVE:
        return Finding(("fragmentation",), "high", evidence)
    if share >= _LARGE or (share >= _NOTABLE and usual.confidence == "low"):
        return Finding(("fragmentation", usual.causes[0]), "medium" if share >= _LARGE else "low", evidence)
    return Finding(("fragmentation",), "low", evidence, is_aside=True)


def _growth(incident: Incident) -> Finding | None:
    readings = incident.progress.readings
    if not readings or incident.phase == "load":
        return None
    evidence = (
        f"The memory that the run printed rose from {readings[0]:g} to {readings[-1]:g}, in {len(readings)} lines."
    )
    return Finding(("eval-accumulation", "leak") if incident.phase == "eval" else ("leak",), "medium", evidence)


def _in_general(incident: Incident) -> Finding | None:
    return None if incident.wording.causes else by_phase(incident)


_RULES: tuple[Callable[[Incident], Finding | None], ...] = (
    _bad_index,
    _overflow,
    _absurd_request,
    _by_wording,
    _capped,
    _other_process,
    _small_card,
    _unseen_holder,
    _held_by_metal,
    _refused_with_room,
    _growth,
    _fragmentation,
    by_site,
    _in_general,
)
