"""Follow a training run on the simulated GPU: its steps and phases, when its memory has settled, and its host RAM.

Every forecast comes through here. A job given by flags tells the tracker where its steps and phases begin. For a script
or a trainer, `memfit.scripts.watching` works that out from its calls. A script's process imports this before the CUDA
shim is in place, so it must import no library but torch.
"""

import dataclasses
import gc
import itertools
import statistics
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version

import torch

from memfit.core.device import Device
from memfit.core.forecast import Finding, HostStage
from memfit.core.job import Job, Recipe
from memfit.core.packages import packages_of
from memfit.core.trace import Phase, Section, Trace
from memfit.core.units import format_bytes
from memfit.estimation.forecast import SimulatedRun
from memfit.estimation.labels import Labels
from memfit.simulator.state import Simulation

MIN_STEPS = 5
"""For memory to settle, where steps may differ."""
SAME_PEAK = 1.001

_MIN_LONG_STEPS, _LONG_STEP_PASSES = 3, 8
_RISING_STEPS = 4
_CACHE_SETTLES_BY_STEP = 12  # Under a leak it never does.
_UNEVEN_WORK = 4  # Logging, or making the optimizer's state, multiplies a step's allocations by less.
_UNTIMED_KERNELS = {
    "custom-kernel": "the cost of custom kernels is unknown",
    "guessed-size": "a size was guessed",
    "recurrent-workspace": "cuDNN's recurrent kernels are not modelled",
}
_FIGURES = {"memory": "memory", "context": "memory outside the allocator", "specs": "architecture", "speed": "speed"}


@dataclass
class Step:
    """From its first forward pass to the end of the optimizer's work. Only a script's steps get their sizes."""

    starts_bytes: dict[int, int] = dataclasses.field(default_factory=dict)
    """What each GPU had allocated."""
    peaks_bytes: dict[int, int] = dataclasses.field(default_factory=dict)
    segment_changes: int = 0
    inputs: list[int] = dataclasses.field(default_factory=list)
    """For each backward pass, the number of elements in its batch."""
    has_longest_batch: bool = False
    is_followed_by_evaluation: bool = False
    allocations: int = 0
    end: tuple[int, int] = (0, 0)
    """Its step in the trace, and how many of that one's events precede the end of the optimizer's work."""
    number: float = 0
    """By the script's own count, which includes the steps that memfit skipped."""
    sections: tuple[Section, ...] = ()
    """Its kernels, if it was timed."""

    @property
    def passes(self) -> int:
        return len(self.inputs)

    @property
    def input_size(self) -> int:
        return max(self.inputs, default=0)

    @property
    def replays_graph(self) -> bool:
        return any(kernel.is_graphed for section in self.sections for kernel in section.kernels)

    @property
    def rise_bytes(self) -> int:
        """A leak raises the peak for ever, but not this. It is the sum over the GPUs, so that a rise on any shows."""
        return sum(map(self.rise_bytes_on, self.peaks_bytes))

    def rise_bytes_on(self, gpu: int) -> int:
        """A graph's replay allocates nothing, and has no peak."""
        return max(self.peaks_bytes.get(gpu, 0) - self.starts_bytes.get(gpu, 0), 0)


class Tracker:
    def __init__(self, simulation: Simulation, has_equal_steps: bool) -> None:
        """`has_equal_steps` says that every step runs the same code on the same batches, as memfit's own does."""
        self.simulation, self.recorder, self.labels = simulation, simulation.recorder, Labels(simulation.recorder)
        self.steps: list[Step] = []
        """Those that have ended."""
        self.step: Step | None = None
        """The one under way."""
        self.first_step = 0
        """Of the loop, trainer or optimizer that is running. Each has a peak of its own."""
        self.untimed_because: str | None = None
        self._has_equal_steps, self._sites = has_equal_steps, simulation.recorder.sites
        self._step_start = self._errors_before = 0
        self._host_needs: list[tuple[HostStage, int, bool]] = []

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """When the collector runs is chance, so it is off. Tensors in cycles then last the whole step: the safe side.

        A script needs it while it loads its data, and loses it at its first step.
        """
        if self._has_equal_steps:
            gc.disable()
        try:
            with self.labels.following():
                yield
        finally:
            gc.enable()

    # Steps and phases.

    def begin_step(self, is_timed: bool = True) -> Step:
        self.note_peak()
        self.note_work()
        if self.steps or self._sites.phase != "evaluation":  # An evaluation that comes first is part of the first step.
            self._next_step()
        card, self.recorder.is_timing = self.recorder.card, is_timed
        self.step, self._sites.phase = Step(card.bytes_by_gpu if card else {}), "forward"
        self._step_start, self._errors_before = len(self.recorder.allocations), len(self.recorder.oom_errors)
        return self.step

    def enter(self, phase: Phase, place: str = "") -> None:
        """Begin a phase, or with `place` another section of it."""
        if self._sites.phase == "backward":
            self.labels.label_gradients()
        if phase == "evaluation" and self.step is None:
            self.recorder.stop_timing()
            if self.steps:
                self.steps[-1].is_followed_by_evaluation = True
            elif not self._sites.step:
                self._next_step()
        self._sites.phase = phase
        self.recorder.mark(place)

    def end_step(self) -> Step:
        assert self.step is not None
        step, count, card = self.step, len(self.steps) + 1, self.recorder.card
        # A full collection takes longer than a small model's step, and a script may take thousands.
        gc.collect(2 if self._has_equal_steps or count.bit_count() == 1 else 1)
        self.note_peak()
        step.segment_changes = card.segment_changes if card else 0
        step.allocations = len(self.recorder.allocations) - self._step_start
        step.end = self._sites.step, self.recorder.position
        self.steps.append(step)
        self.step = None
        self.note_work()
        return step

    def note_peak(self) -> int:
        """The most that training has allocated on one GPU since the last call."""
        peaks_bytes = self.recorder.card.take_peaks_bytes() if self.recorder.card else {}
        if self.step is None or self._sites.phase == "evaluation":
            return 0
        for gpu, peak_bytes in peaks_bytes.items():
            self.step.peaks_bytes[gpu] = max(self.step.peaks_bytes.get(gpu, 0), peak_bytes)
        return max(peaks_bytes.values(), default=0)

    def note_work(self) -> None:
        """What has run since the last step ended counts towards its time: a second optimizer, or a moving average."""
        if self.steps and self.step is None and self.recorder.is_timing:
            has_failed = len(self.recorder.oom_errors) > self._errors_before
            self.steps[-1].sections = () if has_failed else self.recorder.sections()

    def _next_step(self) -> None:
        gc.disable()
        self.recorder.begin_step()

    # When memory has settled.

    def has_settled(self) -> bool:
        """Whether more steps would need no more memory. The first makes the optimizer's state, so it shows nothing.

        Among equal steps, one that leaves behind what it found is proof. Others must stay level for a while.
        """
        steps = self.steps[self.first_step :]
        if self._has_equal_steps:
            return len(steps) > 1 and self.recorder.trace().handed_on() is not None
        if len(steps) < (_MIN_LONG_STEPS if steps[-1].passes >= _LONG_STEP_PASSES else MIN_STEPS) or self.rises():
            return False
        recent = 1 if len(steps) < MIN_STEPS else 2
        highest_bytes = max(step.rise_bytes for step in steps[1:-recent])
        is_level = all(step.rise_bytes <= SAME_PEAK * highest_bytes for step in steps[-recent:])
        cache_is_still = steps[-1].segment_changes == steps[-1 - recent].segment_changes
        return is_level and (cache_is_still or len(steps) >= _CACHE_SETTLES_BY_STEP)

    def rises(self) -> bool:
        """Each of the last steps needed more than the one before, or had a larger batch."""
        steps = self.steps[self.first_step + 1 :]
        earlier = steps[:-_RISING_STEPS]
        if any(step.has_longest_batch and step.input_size >= steps[-1].input_size > 0 for step in earlier):
            return False  # The data is in order of length, and its end has been seen.
        return any(len(gains) == _RISING_STEPS - 1 and min(gains) > 0 for gains in self._gains())

    def last_gain_exceeds(self, factor: float) -> bool:
        """The last step rose by that many times what the one before it did."""
        return any(len(gains) > 1 and gains[-1] > factor * gains[-2] > 0 for gains in self._gains())

    def _gains(self) -> list[list[int]]:
        """From step to step, in the peak and in the batch."""
        steps = self.steps[self.first_step + 1 :][-_RISING_STEPS:]
        series = [step.rise_bytes for step in steps], [step.input_size for step in steps]
        return [[later - earlier for earlier, later in itertools.pairwise(each)] for each in series]

    # Host RAM.

    def note_host(self, stage: HostStage, size_bytes: int, on_every_rank: bool = True) -> None:
        """What this process holds at a stage. Of several figures for one stage, the largest counts."""
        self._host_needs.append((stage, size_bytes, on_every_rank))

    def _host_bytes_by_stage(self, local_ranks: int) -> dict[HostStage, int]:
        """For one machine, whose ranks reach each stage together."""
        stages: dict[HostStage, int] = {}
        for stage, size_bytes, on_every_rank in self._host_needs:
            if size_bytes:
                stages[stage] = max(stages.get(stage, 0), size_bytes * (local_ranks if on_every_rank else 1))
        # Pinned memory goes back to PyTorch's cache and not to the system, so it is still there at these stages.
        for stage in stages.keys() & {"save", "resume", "evaluation"}:
            stages[stage] += stages.get("offload", 0)
        return stages

    # The result.

    @property
    def micro_batches(self) -> int:
        """The backward passes of most steps. An epoch's last may have fewer, or hand some on to the next."""
        return statistics.mode(step.passes for step in self.steps) if self.steps else 1

    def result(
        self,
        trace: Trace,
        job: Job,
        recipe: Recipe,
        device: Device,
        *,
        local_ranks: int,
        assumptions: Iterable[str],
        warnings: Iterable[str],
        findings: Iterable[Finding],
    ) -> SimulatedRun:
        """The caller's assumptions and findings are joined by those of the device and of the simulation."""
        simulation = self.simulation
        timed, untimed = (self.steps[-1], None) if self._has_equal_steps else self._step_to_time()
        is_plain = simulation.torch_device.type != "cuda" and not packages_of(recipe)
        software = _software_assumption(recipe, is_plain)
        assumptions = [software, *assumptions, *_device_assumptions(device), *simulation.assumptions]
        if device.speed and not self._has_equal_steps:
            assumptions.append(
                f"There is no step time, because {untimed}."
                if untimed
                else "The step time is for the largest batch, and leaves out loading data, evaluating and saving."
            )
        return SimulatedRun(
            job=job,
            recipe=recipe,
            device=device,
            model=self.labels.summary(),
            trace=self.labels.finish(dataclasses.replace(trace, sections=timed.sections)),
            timed_step=-1 if self._has_equal_steps else timed.end[0],
            host_bytes_by_stage=self._host_bytes_by_stage(local_ranks),
            attention_kernels=tuple(simulation.attention_kernels),
            assumptions=tuple(assumptions),
            warnings=tuple(warnings),
            findings=(*findings, *simulation.findings.values()),
            routed=simulation.routing.routed(trace),
        )

    def _step_to_time(self) -> tuple[Step, str | None]:
        """The median of the steps with the largest batches, since a few also log or save.

        No time is better than a wrong one, so it may be an empty step, with the reason.
        """
        passes = self.micro_batches
        usual = [step for step in self.steps if step.passes == passes]
        usual = [step for step in usual if step.replays_graph] or usual  # The others only warm up and capture.
        largest = max((step.input_size for step in usual), default=0)
        timed = [step for step in usual if step.sections and step.input_size == largest]
        counts = [step.allocations for step in usual[bool(self.simulation.tuned_kernels) :]]  # The first autotunes.
        unmodelled = (reason for code, reason in _UNTIMED_KERNELS.items() if code in self.simulation.findings)
        if reason := self.untimed_because or next(unmodelled, None):
            return Step(), reason
        if not timed:
            return Step(), "no whole step after the first had the largest batch"
        if len(self.steps) > 2 and all(step.is_followed_by_evaluation for step in self.steps[:-1]):
            return Step(), "the model also runs in evaluation mode at every step"
        if counts and max(counts) > _UNEVEN_WORK * min(counts):
            return Step(), "some steps do far more work than others"
        most = max(sum(step.inputs) for step in timed)
        timed = [step for step in timed if sum(step.inputs) == most]
        timed.sort(key=lambda step: sum(len(section.kernels) for section in step.sections))
        return timed[len(timed) // 2], None


def _software_assumption(recipe: Recipe, is_plain: bool) -> str:
    versions = f"torch {torch.__version__.partition('+')[0]}"
    if "transformers" in sys.modules:
        versions += f" and transformers {sys.modules['transformers'].__version__}"
    if is_plain:
        return f"The job runs on {versions}, with no torch.compile and no kernels from other packages."
    used = (each.name for each in packages_of(recipe) if not each.has_stand_in and each.is_installed)
    return f"The job runs on {versions}{''.join(f', with {name} {version(name)}' for name in used)}."


def _device_assumptions(device: Device) -> Iterator[str]:
    if device.backend == "cpu":
        yield f"Only tensors count, not Python and its libraries. Threads for kernels: {torch.get_num_threads()}."
        return
    yield (
        f"No other process or display uses the GPU, and the job holds {format_bytes(device.context_bytes)} "
        "outside PyTorch's allocator."
    )
    if device.collective_bytes:
        yield f"NCCL holds {format_bytes(device.collective_bytes)} more. That is estimated, not measured."
    for figure, reasoning in device.estimated_figures.items():
        yield f"The GPU's {_FIGURES[figure]} is estimated: {reasoning.rstrip('.')}."
