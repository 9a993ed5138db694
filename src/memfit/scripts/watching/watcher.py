"""Tell a script's phases and steps from its calls to modules, autograd and optimizers."""

import gc
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from memfit.core.forecast import Ending, HostStage, Leak, LongestBatch
from memfit.core.patches import around
from memfit.core.units import GIB, MIB
from memfit.scripts.launch import Steps
from memfit.scripts.watching import source
from memfit.scripts.watching.leaks import may_fill, training_leaks
from memfit.scripts.watching.loaders import Batches, Loaders, first_tensor
from memfit.scripts.watching.loops import Loops
from memfit.scripts.watching.models import Models
from memfit.scripts.watching.optimizers import Optimizers
from memfit.scripts.watching.pacing import PATIENCE_SECONDS, Pacer, Step
from memfit.simulator.recorder import Refusal
from memfit.simulator.state import Simulation

_MAX_REFUSALS_IN_A_ROW = 32
_IDLE_SECONDS = 10
_MAX_HOST_WORK_BYTES = GIB  # Passes on the CPU are real, so a large model gets one and a small one a few dozen.


class Watcher:
    """A step ends with the optimizer's, and the next begins with its first forward pass."""

    def __init__(
        self, simulation: Simulation, steps: Steps, stretches: bool, stop: Callable[[Ending], NoReturn]
    ) -> None:
        assert simulation.recorder.card is not None
        self.simulation, self.card = simulation, simulation.recorder.card
        self.card.stretches = stretches
        self.pacer = Pacer(simulation.recorder, self.card, steps)
        self.models, self.optimizers, self.batches = Models(simulation), Optimizers(), Batches()
        self.loaders = Loaders(simulation, self.card, self.pacer)
        self.loops = Loops(self.pacer, self.card, self.loaders, self._stop_between_steps)
        self.passes = self.host_passes = self.optimizer_steps = 0
        self.model_has_run = self.stopped_between_steps = False
        self.host_bytes_by_stage: dict[HostStage, int] = {}
        self._stop, self._recorder, self._sites = stop, simulation.recorder, simulation.recorder.sites
        self._step = Step()
        self._between_steps = True
        self._in_backward = self._closed = False
        self._refusals_survived = 0
        self._whole_pass_phase: str | None = None

    @property
    def fatal_refusal(self) -> Refusal | None:
        """The first out-of-memory error after which the script never again completed that kind of work."""
        return next(iter(self._recorder.refusals[self._refusals_survived :]), None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.models.install()
        self.optimizers.install()
        self.loaders.install(after_evaluation=self._survive_evaluation)
        self.loops.install()
        if self.pacer.limit is None:
            signal.signal(signal.SIGURG, lambda *_: self._closed or self._stop("settled"))
            threading.Thread(target=self._stop_when_idle, daemon=True).start()
        around(torch.nn.Module, "__call__")(self._call)
        around(torch.autograd, "backward")(self._backward)
        register_optimizer_step_post_hook(self._after_optimizer_step)
        with self._recorder.following(self.models.names):
            yield

    def close(self) -> None:
        self._closed = True
        self._note_peak()
        if self.fatal_refusal and self.fatal_refusal.request.site.phase != "load":
            self.batches.note_failure()
        self.optimizers.label()
        self.host_bytes_by_stage["training" if self._sites.step else "load"] = self.simulation.host.take_peak_bytes()
        self.trace = self._recorder.trace()

    def survive_repeats(self) -> None:
        """For a script that raised nothing: it has gone on before from an OOM error on the very same requests."""
        requests = [(each.request.size_bytes, each.request.site.line) for each in self._recorder.refusals]
        if set(requests) == set(requests[: self._refusals_survived]):
            self._refusals_survived = len(requests)

    def leaks(self) -> list[Leak]:
        return training_leaks(self.pacer, self._recorder.trace(), self.simulation.device.usable_bytes)

    def longest_batch(self) -> LongestBatch | None:
        steps = [*self.pacer.steps, *([] if self._between_steps else [self._step])]
        worst = [step for step in steps if step.has_longest_batch]
        if not worst:
            return None
        usual = max((step.peak_bytes for step in steps[1:] if not step.has_longest_batch), default=None)
        peak_bytes = max(step.peak_bytes for step in worst)
        if not self.batches.lengths_vary and peak_bytes <= (usual or 0):  # The examples are padded or resized alike.
            return None
        return LongestBatch(self.batches.largest_shape, peak_bytes, usual)

    @contextmanager
    def whole_pass(self, module: torch.nn.Module, batch: Any) -> Iterator[None]:
        """For a framework that calls a method of the model, so that only its parts are seen to be called."""
        if self._closed or not self.models.is_on_card(module):
            yield
            return
        self._before_forward(module, first_tensor([batch], {}))
        self._whole_pass_phase = self._sites.phase
        try:
            yield
        finally:
            self._whole_pass_phase = None

    def _call(self, original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._sites.modules or self._in_backward or self._closed) and self.models.has_weights(module):
            self.model_has_run = True
            if self._sites.phase == self._whole_pass_phase:
                self.models.adopt(module)
            elif self.models.is_on_card(module):
                self._before_forward(module, first_tensor(args, kwargs))
        return original(module, *args, **kwargs)

    def _before_forward(self, module: torch.nn.Module, batch: torch.Tensor | None) -> None:
        self.models.adopt(module)
        if self._is_evaluation(module):
            self._stop_if(self.pacer.ending_before_evaluation())
            if not self._sites.step:
                self._leave_loading()
            if self._sites.phase != "evaluation":
                self._note_peak()
            self._sites.phase = "evaluation"
            self.pacer.evaluated |= bool(self.pacer.steps)
            self.loaders.note_evaluation()
            return
        self._begin_training_work()
        if self._sites.phase != "forward" or self._recorder.refusals[self.batches.refusals_seen :]:
            self._note_peak()
            self.batches.begin(module, batch, len(self._recorder.refusals))
            self.models.begin_pass()
        self._sites.phase = "forward"

    def _is_evaluation(self, module: torch.nn.Module) -> bool:
        """A frozen teacher or a reference model runs without gradients too, but as part of a step."""
        if not self.optimizers.may_train(module):
            return self._sites.phase == "evaluation" and self.loaders.is_evaluating
        if torch.is_grad_enabled():  # `from_pretrained` leaves a model in eval mode, and many train it so.
            return not module.training and self.models.was_trained_in_training_mode(module)
        # A library's pipeline samples from a model that nobody has put in eval mode.
        is_apart = self._between_steps and (self.loops.branches.is_early or self.loops.have_ended)
        return not module.training or self.loaders.is_evaluating or is_apart

    def _begin_training_work(self) -> None:
        if len(self._recorder.refusals) - self._refusals_survived > _MAX_REFUSALS_IN_A_ROW:
            self._stop("out-of-memory")
        if self._between_steps:
            self.loops.before_step()
        self.stopped_between_steps = self._between_steps
        loop_skips = bool(self.loops.active) and not self.pacer.framework_skips
        self._stop_if(self.pacer.ending_before_training(self._step.passes, loop_skips))
        self.stopped_between_steps = False
        if not self._between_steps:
            return
        self._note_peak()
        if not self._sites.step:
            self._leave_loading()
        elif self.pacer.steps:
            self._recorder.begin_step()
        self._between_steps = False
        self._step = Step(start_bytes=self.card.allocator.allocated_bytes)
        self._sites.phase = "optimizer"  # So that the first forward pass is seen to begin.

    def _leave_loading(self) -> None:
        self.host_bytes_by_stage["load"] = self.simulation.host.take_peak_bytes()
        self._recorder.begin_step()
        gc.disable()  # When it runs is chance. Without it, tensors caught in cycles last the whole step: the safe side.

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        loss = first_tensor([tensors], {})
        if self._in_backward or self._closed or loss is None:
            return original(tensors, *args, **kwargs)
        if not loss.is_cuda and not self.models.names:
            self._note_host_pass()
            return original(tensors, *args, **kwargs)
        del loss
        self._begin_training_work()
        self.models.before_backward()
        self.loaders.note_training()
        self._sites.phase, self._in_backward = "backward", True
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
            self.models.label_gradients()
            self._sites.phase = "optimizer"
        self._after_backward()
        return None

    def _after_backward(self) -> None:
        self.passes += 1
        self._step.passes += 1
        input_size = self.batches.note_backward(self.loops.sizes.is_ahead)
        self._step.input_size = max(self._step.input_size, input_size)
        self._step.has_longest_batch |= self.loaders.note_pass(input_size)
        if not self.optimizer_steps:
            self.optimizers.remember_unstepped(self.models.parameters())
            if not any(refusal.request.site.phase == "optimizer" for refusal in self._recorder.refusals):
                self._refusals_survived = len(self._recorder.refusals)
        if not self.optimizers.any_made:
            self._end_step()
        else:
            gc.collect(1)

    def _after_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        if self._closed or not self._sites.step:
            return
        if is_first := self.optimizers.note_first_step(optimizer):
            self.pacer.begin_stage()
        if is_first or len(self.pacer.steps) < 2:
            self.optimizers.label(self.models.owner)
        if self._in_backward:  # One optimizer for each weight, stepped by hooks: each pass is then a step.
            self.optimizers.any_made, self.optimizer_steps = False, self.passes + 1
        elif not self._between_steps:
            self.optimizer_steps += 1
            self._end_step()

    def _end_step(self) -> None:
        count = len(self.pacer.steps) + 1
        gc.collect(1 if count & (count - 1) else 2)  # A full collection takes longer than a small model's step.
        self._note_peak()
        self._between_steps, self._refusals_survived = True, len(self._recorder.refusals)
        self._step.segment_changes = self.card.allocator.segment_changes
        self._step.end = self._sites.step, self._recorder.position
        self.loaders.after_step(count)
        if self.pacer.add(self._step, busy=self.loaders.is_rehearsing):
            self.pacer.looks_further |= self.batches.sizes_vary and not self.loaders.shows_longest
            self.pacer.looks_further |= any(map(may_fill, self.leaks()))  # It may be a buffer that is filling.

    def _survive_evaluation(self) -> None:
        if self.fatal_refusal and self.fatal_refusal.request.site.phase == "evaluation":
            self._refusals_survived = len(self._recorder.refusals)

    def _note_peak(self) -> None:
        peak_bytes = self.card.take_peak_bytes()
        if self._sites.phase not in ("load", "evaluation") and not self._between_steps:
            self._step.peak_bytes = max(self._step.peak_bytes, peak_bytes)
            self.batches.note_peak(peak_bytes)

    def _note_host_pass(self) -> None:
        self.host_passes += 1
        work_bytes = self.host_passes * max(self.simulation.host.current_bytes, 16 * MIB)
        self._stop_if("step-limit" if work_bytes > _MAX_HOST_WORK_BYTES and not self.passes else None)

    def _stop_when_idle(self) -> None:
        """Work on the host is real, and merging or scoring there can take hours."""
        pacer, main, allocations, idle_seconds = self.pacer, threading.main_thread().ident or 0, 0, 0
        while not self._closed:
            time.sleep(1)
            idle_seconds = idle_seconds + 1 if allocations == len(self._recorder.allocations) else 0
            allocations = len(self._recorder.allocations)
            if idle_seconds < _IDLE_SECONDS or not pacer.steps:
                continue
            frame = sys._current_frames().get(main)
            is_over = source.waits_on_host(frame) and not source.ahead(frame, in_loop=False).may_use_card
            if not is_over and idle_seconds > PATIENCE_SECONDS and (pacer.evaluated or self.loops.have_ended):
                pacer.has_more_to_show = source.ahead(frame, in_loop=bool(self.loops.active)).may_use_card
                is_over = pacer.gave_up = True
            if is_over:
                return signal.pthread_kill(main, signal.SIGURG)
        return None

    def _stop_between_steps(self, ending: Ending) -> NoReturn:
        self.stopped_between_steps = self._between_steps and self._sites.phase == "optimizer"
        self._stop(ending)

    def _stop_if(self, ending: Ending | None) -> None:
        if ending is not None:
            self._stop(ending)
