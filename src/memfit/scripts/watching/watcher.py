"""Work out a script's phases and steps from its calls to modules, autograd and optimizers, and tell the tracker."""

import functools
import gc
import os
import signal
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from memfit.core.forecast import Ending
from memfit.core.patches import around, wrapping
from memfit.core.units import GIB, MIB
from memfit.estimation.labels import optimizer_state
from memfit.estimation.tracker import MIN_STEPS, Step, Tracker
from memfit.scripts.command import Steps
from memfit.scripts.watching import source
from memfit.scripts.watching.leaks import may_fill, training_leaks
from memfit.scripts.watching.loaders import Batches, Loaders
from memfit.scripts.watching.loops import Loops
from memfit.scripts.watching.pacing import PATIENCE_SECONDS, Pacer
from memfit.simulator.compiler import dynamo
from memfit.simulator.compiler.compiling import clock
from memfit.simulator.device import unrecorded
from memfit.simulator.internals import local
from memfit.simulator.recorder import FailedRequest
from memfit.simulator.state import Simulation, current

_MAX_OOM_ERRORS_IN_A_ROW = 32
_IDLE_SECONDS = 10
_MAX_HOST_WORK_BYTES = GIB  # Passes on the CPU are real, so a large model gets one and a small one a few dozen.


class Watcher:
    """A step ends with the optimizer's, and the next begins with its first forward pass."""

    def __init__(self, simulation: Simulation, steps: Steps, grows: bool, stop: Callable[[Ending], NoReturn]) -> None:
        """With `grows`, a full card raises no OOM error."""
        self.simulation, self.tracker = simulation, Tracker(simulation, has_equal_steps=False)
        self.pacer = Pacer(self.tracker, steps)
        self.card, self.card.grows = self.pacer.card, grows
        self.optimizers, self.batches = Optimizers(), Batches()
        self.loaders = Loaders(self.pacer, after_evaluation=self._survive_evaluation)
        self.loops = Loops(self.pacer, self.loaders, self._stop_after_loop)
        self.passes = self.host_passes = self.optimizer_steps = 0
        self.model_has_run = self.stopped_between_steps = False
        self._stop, self._labels, self._recorder = stop, self.tracker.labels, simulation.recorder
        self._sites, self._oom_errors = simulation.recorder.sites, simulation.recorder.oom_errors
        self._errors_survived = self._pass_start = 0
        self._in_backward = self._in_whole_step = self._closed = False
        self._whole_pass_phase: str | None = None
        self._called_in_pass: weakref.WeakSet[Module] = weakref.WeakSet()
        self._trained_in_training_mode: weakref.WeakKeyDictionary[Module, bool] = weakref.WeakKeyDictionary()

    @property
    def fatal_oom(self) -> FailedRequest | None:
        """The first OOM error after which the script never again completed that kind of work."""
        return next(iter(self._oom_errors[self._errors_survived :]), None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.optimizers.install()
        self.loaders.install()
        self.loops.install()
        if self.pacer.limit is None:
            signal.signal(signal.SIGURG, lambda *_: self._closed or self._stop("settled"))
            threading.Thread(target=self._stop_when_idle, daemon=True).start()
        dynamo.on_inlined_call.append(self._note_call)
        around(Module, "_replicate_for_data_parallel")(self._name_replica)
        around(torch.autograd, "backward")(self._backward)
        register_optimizer_step_post_hook(self._after_optimizer_step)
        with self.tracker.tracking(), wrapping(Module, "__call__", self._call):  # Outside the tracker's own wrapper.
            yield

    def close(self) -> None:
        """Whatever runs from now on is left out of `trace`."""
        self._closed = True
        self._note_peak()
        if self.fatal_oom and self.fatal_oom.request.site.phase != "load":
            self.batches.note_failure()
        for optimizer in self.optimizers.live:
            self._labels.label_optimizer(optimizer)
        self._note_host()
        self.tracker.note_host("offload", self.simulation.host.offloaded_peak_bytes)
        self.trace = self.tracker.recorder.trace()

    def survive_repeats(self) -> None:
        """For a script that raised nothing: it has gone on before from an OOM error on the very same requests."""
        requests = [(each.request.size_bytes, each.request.site.line) for each in self._oom_errors]
        if set(requests) == set(requests[: self._errors_survived]):
            self._errors_survived = len(requests)

    @contextmanager
    def whole_pass(self, module: Module, batch: Any) -> Iterator[None]:
        """For a framework that calls a method of the model, so that only its parts are seen to be called."""
        if self._closed or not self._is_on_card(module):
            yield
            return
        self._before_forward(module, _first_tensor([batch], {}))
        self._whole_pass_phase = self._sites.phase
        try:
            yield
        finally:
            self._whole_pass_phase = None

    @contextmanager
    def whole_step(self) -> Iterator[None]:
        """For an engine that steps its optimizer piece by piece, and has more to do after the last piece."""
        self._in_whole_step = True
        try:
            yield
        finally:
            self._in_whole_step = False
        if self.tracker.step is not None and not self._closed:
            self.optimizer_steps += 1
            self._end_step()

    def _call(self, original: Any, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._sites.modules:
            self._note_call(module, _first_tensor(args, kwargs))
        return original(module, *args, **kwargs)

    def _name_replica(self, original: Any, module: Module) -> Module:
        replica = original(module)
        self._labels.names[replica] = self._labels.names.get(module, "")
        return replica

    def _note_call(self, module: Module, batch: torch.Tensor | None) -> None:
        is_outermost = not (self._sites.modules or self._in_backward or self._closed)
        if is_outermost and next(module.parameters(), None) is not None:
            self.model_has_run = True
            if self._sites.phase == self._whole_pass_phase:
                self._add_model(module)
            elif self._is_on_card(module):
                self._before_forward(module, batch)

    def _is_on_card(self, module: Module) -> bool:
        return module in self._labels.models or any(map(_runs_on_card, module.parameters()))

    def _add_model(self, module: Module) -> None:
        self._labels.add_model(module)
        if module in self._labels.models:
            self._called_in_pass.add(module)

    def _before_forward(self, module: Module, batch: torch.Tensor | None) -> None:
        self._add_model(module)
        if self._is_evaluation(module):
            if ending := self.pacer.ending_before_evaluation():
                self._stop(ending)
            if self._sites.phase != "evaluation":
                self._note_peak()
                self._note_host()
                self.tracker.enter("evaluation")
            self.pacer.evaluated |= bool(self.pacer.steps)
            self.loaders.note_evaluation()
            return
        self._begin_pass(module, batch)
        if self._recorder.capture:  # A replay of the graph is a pass too. It must keep neither of these on the GPU.
            kept: Any = weakref.proxy(module)
            like = None if batch is None else torch.empty(batch.shape, device="meta")
            self._recorder.on_replay(functools.partial(self._begin_pass, kept, like))

    def _begin_pass(self, module: Module, batch: torch.Tensor | None) -> None:
        is_new_pass = self.tracker.step is None or self._sites.phase != "forward"
        self._step_under_way(batch)
        if is_new_pass or self._oom_errors[self.batches.errors_seen :]:
            self._note_peak()
            self.batches.begin(module, batch, len(self._oom_errors))
            self.tracker.enter("forward")
            self._pass_start = len(self.tracker.recorder.allocations)

    def _is_evaluation(self, module: Module) -> bool:
        """A frozen teacher or a reference model runs without gradients too, but as part of a step."""
        if not self.optimizers.may_train(module):
            return self._sites.phase == "evaluation" and self.loaders.is_evaluating
        if torch.is_grad_enabled():  # `from_pretrained` leaves a model in eval mode, and many train it so.
            return not _is_training(module) and self._trained_in_training_mode.get(module, False)
        # A library's pipeline samples from a model that nobody has put in eval mode.
        is_apart = self.tracker.step is None and (self.loops.branches.is_early or self.pacer.training_has_ended)
        return not _is_training(module) or self.loaders.is_evaluating or is_apart

    def _step_under_way(self, batch: torch.Tensor | None = None) -> Step:
        """Between steps it begins one, unless the script has shown enough."""
        tracker = self.tracker
        if len(self._oom_errors) - self._errors_survived > _MAX_OOM_ERRORS_IN_A_ROW:
            self._stop("out-of-memory")
        if tracker.step is None:
            self.loops.before_step()
        if ending := self.pacer.ending_before_training():
            self.stopped_between_steps = tracker.step is None
            self._stop(ending)
        if tracker.step is not None:
            return tracker.step
        self._note_host()
        # Timing slows the simulation, so after the first steps it is only for batches that may be the largest.
        is_larger = batch is not None and batch.numel() > self.batches.most_elements
        is_early = len(tracker.steps) < MIN_STEPS or self._recorder.graph_kernels > 0  # Replays begin after a warm-up.
        return tracker.begin_step(is_timed=is_early or is_larger or self.loaders.serves_longest)

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        loss = _first_tensor([tensors], {})
        if self._in_backward or self._closed or loss is None:
            return original(tensors, *args, **kwargs)
        if not loss.is_cuda and not self._labels.names:
            self._note_host_pass()
            return original(tensors, *args, **kwargs)
        del loss
        self._begin_backward()
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._leave_backward()
        return self._after_backward()

    def _begin_backward(self) -> None:
        self._recorder.on_replay(self._begin_backward)
        self._step_under_way()
        self._trained_in_training_mode.update({model: _is_training(model) for model in self._called_in_pass})
        self._called_in_pass.clear()
        self.loaders.note_training()
        self._labels.label_activations(self._pass_start)  # A script may compute its loss outside any module.
        self.tracker.enter("backward")
        self._in_backward = True

    def _leave_backward(self) -> None:
        self._recorder.on_replay(self._leave_backward)
        self._in_backward = False
        self.tracker.enter("optimizer")

    def _after_backward(self) -> None:
        self._recorder.on_replay(self._after_backward)
        step = self.tracker.step
        assert step is not None
        self.passes += 1
        step.inputs.append(self.batches.note_backward(self.loops.sizes.is_ahead))
        step.has_longest_batch |= self.loaders.note_pass(step.inputs[-1])
        if not self.optimizer_steps:
            self.optimizers.remember_unstepped(self._labels.parameters())
            if not any(error.request.site.phase == "optimizer" for error in self._oom_errors):
                self._errors_survived = len(self._oom_errors)
        if not self.optimizers.any_made:
            self._end_step()
        else:
            gc.collect(1)

    def _after_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        tracker = self.tracker
        if self._closed or not self._sites.step:
            return
        kept = weakref.ref(optimizer)
        self._recorder.on_replay(lambda: None if (alive := kept()) is None else self._after_optimizer_step(alive))
        if is_first := self.optimizers.note_first_step(optimizer):
            self.pacer.begin_stage()
            if not any(map(_runs_on_card, _weights(optimizer))):
                tracker.untimed_because = "an optimizer runs on the CPU"
            elif self.optimizer_steps and tracker.step is not None and not self._in_backward:
                tracker.untimed_because = "different steps use different optimizers"
        if is_first or len(tracker.steps) < 2:
            self._labels.label_optimizer(optimizer)
        if self._in_backward:  # One optimizer for each weight, stepped by hooks: each pass is then a step.
            self.optimizers.any_made, self.optimizer_steps = False, self.passes + 1
        elif tracker.step is None or self._in_whole_step:
            tracker.note_work()
        else:
            self.optimizer_steps += 1
            self._end_step()

    def _end_step(self) -> None:
        pacer = self.pacer
        self._note_peak()
        step = self.tracker.end_step()
        self._errors_survived = len(self._oom_errors)
        self.loaders.after_step()
        if pacer.after_step(step, awaits_longest=self.loaders.serves_longest):
            pacer.looks_further |= self.batches.sizes_vary and not self.loaders.shows_longest
            pacer.looks_further |= any(map(may_fill, training_leaks(pacer)))  # It may be a buffer that is filling.

    def _survive_evaluation(self) -> None:
        if self.fatal_oom and self.fatal_oom.request.site.phase == "evaluation":
            self._errors_survived = len(self._oom_errors)

    def _note_peak(self) -> None:
        self.batches.note_peak(self.tracker.note_peak())

    def _note_host(self) -> None:
        """As loading ends, and as the script does."""
        host = self.simulation.host
        if not self._sites.step:
            is_lean = os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() == "true"
            first_rank_loads = is_lean and "ACCELERATE_USE_FSDP" in os.environ
            peak_bytes = host.take_peak_bytes()
            if first_rank_loads:  # The others hold their offloaded shards, and the copies from which those were pinned.
                peak_bytes += 2 * host.offloaded_peak_bytes * (torch.cuda.device_count() - 1)
            self.tracker.note_host("load", peak_bytes, on_every_rank=not first_rank_loads)
        elif self._closed:
            self.tracker.note_host("training", host.take_peak_bytes())

    def _note_host_pass(self) -> None:
        self.host_passes += 1
        work_bytes = self.host_passes * max(self.simulation.host.current_bytes, 16 * MIB)
        if work_bytes > _MAX_HOST_WORK_BYTES and not self.passes:
            self._stop("step-limit")

    def _stop_when_idle(self) -> None:
        """Work on the host is real, and merging or scoring there can take hours."""
        pacer, main, allocations, busy_at = self.pacer, threading.main_thread().ident or 0, 0, clock()
        while not self._closed:
            time.sleep(1)
            busy_at = busy_at if allocations == len(pacer.recorder.allocations) else clock()
            allocations, idle_seconds = len(pacer.recorder.allocations), clock() - busy_at
            if idle_seconds < _IDLE_SECONDS or not pacer.steps:
                continue
            frame = sys._current_frames().get(main)
            is_over = source.waits_on_host(frame) and not source.ahead(frame, in_loop=False).may_use_card
            if not is_over and idle_seconds > PATIENCE_SECONDS and (pacer.evaluated or pacer.training_has_ended):
                pacer.has_more_to_show = source.ahead(frame, in_loop=bool(pacer.loops)).may_use_card
                is_over = pacer.gave_up = True
            if is_over:
                return signal.pthread_kill(main, signal.SIGURG)
        return None

    def _stop_after_loop(self) -> NoReturn:
        self.stopped_between_steps = self.tracker.step is None and self._sites.phase == "optimizer"
        self._stop("settled")


def _is_training(model: Module) -> bool:
    """DeepSpeed's engine passes `eval()` on to the module that it wraps, and stays in training mode itself."""
    return model.training and dict(model.named_children()).get("module", model).training


def _runs_on_card(weight: Any) -> bool:
    """FSDP and ZeRO may keep a weight on the host between its uses."""
    if weight.is_cuda or current().host.is_offloading:
        return True
    return local(weight) is not weight and weight.device_mesh.device_type == "cuda"


def _first_tensor(args: Iterable[Any], kwargs: Mapping[Any, Any]) -> torch.Tensor | None:
    """A call's main input: the token ids if it names them."""
    for value in (kwargs.get("input_ids"), *args, *kwargs.values()):
        if isinstance(value, Mapping):
            value = _first_tensor((), value)
        elif isinstance(value, (list, tuple)):
            value = _first_tensor(value[:4], {})
        if isinstance(value, torch.Tensor):
            return value
    return None


class Optimizers:
    """Follows a script's optimizers, and sizes the state of one that it never steps."""

    def __init__(self) -> None:
        self.any_made = False
        self.live: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.copied: set[int] = set()
        """The ids of weights whose optimizer holds copies in their place."""
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._copies: dict[frozenset[int], Optimizer] = {}
        """By the weights that each would update."""

    def install(self) -> None:
        @around(Optimizer, "__init__")
        def make(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.live.add(optimizer)
            self.any_made = True

    def may_train(self, module: Module) -> bool:
        stepped = self.copied | {id(weight) for optimizer in self.live for weight in _weights(optimizer)}
        return any(id(weight) in stepped if stepped else weight.requires_grad for weight in module.parameters())

    def note_first_step(self, optimizer: Optimizer) -> bool:
        """Whether this is it, and so whether it has new state. A script may make one optimizer after another."""
        is_first = optimizer not in self._stepped
        self._stepped.add(optimizer)
        if is_first:
            stepped = set(map(id, _weights(optimizer)))
            self._copies = {
                weights: copy for weights, copy in self._copies.items() if weights and weights.isdisjoint(stepped)
            }
        return is_first

    def remember_unstepped(self, weights: Iterable[torch.Tensor]) -> None:
        """Copies over meta weights, since the script's own may be gone when it ends. With none, AdamW stands in."""
        if self._copies:
            return
        on_card = (optimizer for optimizer in self.live if any(map(_runs_on_card, _weights(optimizer))))
        self._copies = {frozenset(map(id, _weights(optimizer))): _copy_on_meta(optimizer) for optimizer in on_card}
        if not self.any_made and (trained := [_on_meta(weight) for weight in weights if weight.grad is not None]):
            self._copies = {frozenset(): torch.optim.AdamW(trained)}
            self.live.clear()
            self.any_made = False

    def unstepped_state_bytes(self) -> int | None:
        if not self._copies:
            return None
        with unrecorded(), torch.no_grad():
            for copy in self._copies.values():
                for group in copy.param_groups:
                    group["params"] = [_with_gradient(weight) for weight in group["params"]]
                type(copy).step(copy)  # A scheduler leaves its own `step` on the instance.
        states = (
            tensor
            for copy in self._copies.values()
            for weight in _weights(copy)
            for tensor in optimizer_state(copy, weight)
        )
        return sum(tensor.nbytes for tensor in states if tensor.is_cuda and tensor.dim())


def _weights(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _copy_on_meta(optimizer: Optimizer) -> Optimizer:
    copy = object.__new__(type(optimizer))
    groups = [
        group | {"params": [_on_meta(weight) for weight in group["params"] if weight.requires_grad]}
        for group in optimizer.param_groups
    ]
    vars(copy).update(vars(optimizer), state=defaultdict(dict), param_groups=groups)
    vars(copy).pop("step", None)
    return copy


def _on_meta(weight: torch.Tensor) -> torch.Tensor:
    return torch.empty(local(weight).shape, dtype=weight.dtype, device="meta")


def _with_gradient(model: torch.Tensor) -> torch.nn.Parameter:
    weight = torch.nn.Parameter(torch.empty_like(model, device="cuda"))
    weight.grad = torch.empty_like(weight)
    return weight
