"""Compile a deep model of equal blocks at two shallow depths, and repeat the block by which they differ.

Compiling takes seconds for each block. So only the first few blocks go through the compiler, and what its wrappers do
is logged instead of counted. The shallower log, with one block repeated, must equal the deeper one in every event. The
block is then repeated to the model's depth, and that log is replayed. The rest of the step runs on the whole model.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from memfit.core.device import Kernel
from memfit.core.forecast import Finding
from memfit.core.job import Recipe
from memfit.core.patches import is_at_least, replacing
from memfit.core.units import round_up
from memfit.estimation.repeats import Event, Irregular, Pass, extended
from memfit.models.parts import find_blocks
from memfit.savers.forwards import replace_forward, replacements_on
from memfit.simulator import state, storage
from memfit.simulator.compiler import inductor_benchmarks
from memfit.simulator.compiler.compiled_values import unseen
from memfit.simulator.device import forget_values
from memfit.simulator.layout import Layout
from memfit.simulator.recorder import Recorder
from memfit.simulator.values import tensors_in

CODE = "compile-extended"
DEPTHS = (4, 5), (5, 6)
"""Tried in turn. The blocks at either end are compiled differently, and two alike must lie between them."""
_SMALL_BYTES = 4096
"""Sizes are compared in these, since the seeds of all the graph's dropouts are one small tensor."""
_EXTENDED = (
    "The model was compiled with {} and with {} of its {} blocks, and the block by which those differ was repeated. "
    "Inductor may order or reuse a few buffers of the whole graph differently, so the margin has room for one block's."
)


def extend(model: Any, recipe: Recipe, depths: tuple[int, int]) -> None:
    """Where it can be done. A step may still raise `Irregular`, and the job must then be simulated without this."""
    if recipe.parallel or recipe.offload or recipe.step_in_backward:  # They act between the blocks.
        return
    compiled, blocks = [each for each in model.modules() if "compile" in replacements_on(each)], find_blocks(model)
    if len(compiled) != 1 or len(blocks) <= sum(depths) + 1 or not _are_equal(blocks, model.config.get_text_config()):
        return
    for name, each in compiled[0].named_modules():
        if isinstance(each, torch.nn.ModuleList) and list(each) == blocks:
            replace_forward(compiled[0], CODE, _Extension(name, depths))


def always_makes_mask() -> bool:
    """Then a batch with no padding need not be compiled too. See `_ignore_causal_mask_sdpa` in transformers 5.27."""
    return CODE in state.current().findings and not is_at_least("torch", 2, 14)


def _are_equal(blocks: list[torch.nn.Module], config: Any) -> bool:
    def describe(module: torch.nn.Module) -> object:
        plain = {name: each for name, each in vars(module).items() if isinstance(each, (int, float, str, type(None)))}
        tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
        layouts = [(each.shape, each.dtype, each.requires_grad) for each in tensors]
        return type(module), plain | {"layer_idx": None}, replacements_on(module), layouts

    by_block = [each for each in vars(config).values() if isinstance(each, (list, tuple)) and len(each) == len(blocks)]
    by_block.append([list(map(describe, block.modules())) for block in blocks])
    return all(item == each[0] for each in by_block for item in each)


class _Log(Recorder):
    """One call of the model at one depth, and its backward pass. An allocation's index is its place in `events`."""

    def __init__(self, blocks_name: str) -> None:
        super().__init__()
        self.sites, self.card = (recorder := state.current().recorder).sites, recorder.card
        self.events: list[Any] = []
        self.kernels, self.ends = self.events, [0]
        self.tangents: list[Layout | None] = []
        self._number = re.compile(rf"(?<=\b{re.escape(blocks_name.rpartition('.')[2])}\.)\d+")

    def allocate(self, size_bytes: int, shape: tuple[int, ...] = (), dtype: str = "", gpu: int | None = None) -> int:
        site = self.sites.current()
        self._note("allocate", site.module, size_bytes, detail=(size_bytes, shape, dtype, site.line))
        return len(self.events) - 1

    def release(self, index: int) -> None:
        self.events.append(Event("release", size_bytes=self.events[index].size_bytes, target=index))

    def take_workspace(self, sizes_bytes: Any) -> None:
        self.events.append(Event("workspace", tuple(sizes_bytes)))

    def give(self, name: str, tensor: torch.Tensor) -> None:
        """An output or a gradient."""
        if not storage.is_simulated(tensor) or (place := storage.storage_of(tensor)).recorder is not self:
            raise Irregular
        self._note("give", name, place.size_bytes, target=place.index, detail=Layout.of(tensor))

    def _note(self, action: str, name: str, size_bytes: int, **fields: Any) -> None:
        block = int(found[0]) if (found := self._number.search(name)) else None
        name, size_bytes = self._number.sub("{}", name, 1), round_up(size_bytes, _SMALL_BYTES)
        self.events.append(Event(action, name, size_bytes, block, **fields))

    @contextmanager
    def logging(self) -> Iterator[None]:
        """One pass. What autotuning copies depends on the memory in use, so it waits for the replay."""

        def autotune(source: str, mutated: list[torch.Tensor]) -> None:
            self.events.append(Event("autotune", tuple(map(Layout.of, mutated)), detail=source))

        try:
            with replacing(state.current(), recorder=self), replacing(inductor_benchmarks, autotune=autotune):
                yield
        except Exception as error:  # If the whole model fails too, it says why.
            raise Irregular from error
        self.ends.append(len(self.events))

    def passes(self) -> list[Pass]:
        events = [_launch(each) if isinstance(each, Kernel) else each for each in self.events]
        return [events[start:end] for start, end in zip(self.ends, self.ends[1:], strict=False)]


def _launch(kernel: Kernel) -> Event:
    return Event("kernel", (kernel.family, kernel.dtype, kernel.size_bytes // _SMALL_BYTES), detail=kernel)


class _Root(torch.autograd.Function):
    """Starts a log's backward pass without holding its outputs, or their gradients, any longer than a real one."""

    @staticmethod
    def forward(ctx: Any, log: _Log, *_: torch.Tensor) -> torch.Tensor:
        ctx.log = log
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        def make(number: int, layout: Layout) -> torch.Tensor:
            forget_values(tensor := storage.empty_strided(layout.shape, layout.stride, layout.dtype))
            ctx.log.events[-1] = Event("tangent", number, ctx.log.events[-1].size_bytes)
            return tensor

        return None, *(layout and make(number, layout) for number, layout in enumerate(ctx.log.tangents))


class _Extension:
    """Goes around the compiled forward."""

    def __init__(self, blocks_name: str, depths: tuple[int, int]) -> None:
        self.blocks_name, self.depths = blocks_name, depths
        self.constants: list[torch.Tensor] | None = None
        """What the first call leaves behind."""

    def __call__(self, model: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (model.training and torch.is_grad_enabled()):
            return inner(*args, **kwargs)
        if any(each.requires_grad for each in tensors_in([*args, *kwargs.values()])):
            raise Irregular
        call = _Call(self, model, functools.partial(inner, *args, **kwargs))
        return pytree.tree_unflatten(_Replay.apply(call, *call.weights.values()), call.outputs[0])


class _Call:
    def __init__(self, extension: _Extension, model: Any, run: Callable[[], Any]) -> None:
        self.extension, self.logs = extension, [_Log(extension.blocks_name) for _ in extension.depths]
        self.weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.held: dict[int | None, torch.Tensor] = {}
        blocks, self._roots = model.get_submodule(extension.blocks_name), []
        self.depth, self._position = len(blocks), 0
        for depth, log in zip(extension.depths, self.logs, strict=True):
            with log.logging(), replacing(blocks, _modules=dict(list(blocks.named_children())[:depth])):
                self._roots.append(self._forward(log, run))

    def _forward(self, log: _Log, run: Callable[[], Any]) -> torch.Tensor:
        outputs, structure = pytree.tree_flatten(run())
        for number, output in enumerate(outputs):
            log.give(str(number), output)
        self.outputs = structure, [each.requires_grad for each in outputs]
        return _Root.apply(log, *outputs)

    def backward(self, tangents: list[torch.Tensor | None]) -> None:
        for log, root in zip(self.logs, self._roots, strict=True):
            log.tangents = [None if each is None else Layout.of(each) for each in tangents]
            _require_one_graph(root)
            with log.logging():
                gradients = torch.autograd.grad(root, list(self.weights.values()), allow_unused=True)
            with log.logging():
                for name, gradient in zip(self.weights, gradients, strict=True):
                    if gradient is not None:
                        log.give(name, gradient)

    def replay(self, tangents: list[Any]) -> dict[str, torch.Tensor]:
        """The events that are new since the last replay. Returns what they give."""
        shallower, deeper = (log.passes() for log in self.logs)
        events = extended(shallower, deeper, self.depth - self.extension.depths[1])
        recorder, given = state.current().recorder, {}
        for position, (action, what, _, block, target, detail) in list(enumerate(events))[self._position :]:
            if action == "allocate":
                self.held[position] = _allocate(what.format(block), *detail)
            elif action == "tangent":
                self.held[position], tangents[what] = tangents[what], None
            elif action == "release":
                del self.held[target]
            elif action == "give":
                given[what.format(block)] = _view(self.held[target], detail)
            elif action == "workspace":
                recorder.take_workspace(what)
            elif action == "autotune":
                inductor_benchmarks.autotune(detail, list(map(_on_meta, what)))
            elif recorder.kernels is not None:
                recorder.kernels.append(detail)
        self._position = len(events)
        if len(deeper) > 1:
            self._finish(events, _allocated_bytes(deeper) - _allocated_bytes(shallower))
        return given

    def _finish(self, events: Pass, block_bytes: int) -> None:
        gradients = {event.target for event in events if event.action == "give"}
        left = [tensor for position, tensor in self.held.items() if position not in gradients]
        if self.extension.constants is None:
            self.extension.constants = left
        elif left:
            raise Irregular
        self.held.clear()
        text = _EXTENDED.format(*self.extension.depths, self.depth)
        state.current().find(Finding(CODE, text, "wider-margin", block_bytes))


class _Replay(torch.autograd.Function):
    boxed_grads_call = True  # As AOTAutograd's own, whose wrapper releases the gradients that it is given.

    @staticmethod
    def forward(ctx: Any, call: _Call, *_: torch.Tensor) -> Any:
        ctx.call, outputs = call, tuple(call.replay([]).values())
        ctx.set_materialize_grads(False)  # The log has those zeros.
        ctx.mark_non_differentiable(*(each for each, flag in zip(outputs, call.outputs[1], strict=True) if not flag))
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        tangents = given[0] if isinstance(given[0], list) else list(given)
        ctx.call.backward(tangents)
        return None, *map(ctx.call.replay(tangents).get, ctx.call.weights)


def _require_one_graph(root: torch.Tensor) -> None:
    """The replay hands over every gradient at its end, as only the last node of a backward pass does."""
    waiting, nodes = [root.grad_fn], {}
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = [each for each, _ in node.next_functions if each is not None]
            waiting += nodes[node]
    givers = [following for following in nodes.values() if any(not nodes[each] for each in following)]
    if len(givers) != 1 or any(nodes[each] for each in givers[0]):
        raise Irregular


def _allocated_bytes(passes: list[Pass]) -> int:
    return sum(event.size_bytes for each in passes for event in each if event.action == "allocate")


def _allocate(module: str, size_bytes: int, shape: tuple[int, ...], dtype: str, line: str) -> torch.Tensor:
    with unseen():
        forget_values(tensor := storage.empty((round_up(size_bytes, _SMALL_BYTES),), torch.uint8))
    sites = (recorder := state.current().recorder).sites
    before, sites.compiled = sites.compiled, (module, line, "")
    storage.storage_of(tensor).index = recorder.allocate(size_bytes, shape, dtype)
    sites.compiled = before
    return tensor


def _view(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """With no base, which would keep autograd from adding to it in place."""
    return tensor.view(layout.dtype).as_strided(layout.shape, layout.stride, layout.offset).data


def _on_meta(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
