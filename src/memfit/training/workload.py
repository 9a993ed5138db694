"""A job made ready to run: the same for the simulated device and for a real one."""

import dataclasses
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import LogitsProcessorList

from memfit.core.device import Device
from memfit.core.errors import InputError, MemfitError, summarise
from memfit.core.forecast import ModelSummary
from memfit.core.job import Job, Recipe, reconcile
from memfit.core.limits import MAX_MICRO_STEPS, check_tokens
from memfit.core.trace import Phase
from memfit.core.units import ceil_div
from memfit.models.build import build_model, uses_sdpa
from memfit.models.config import loading_precision
from memfit.models.lora import add_lora
from memfit.models.quantization import Move, load_quantized, parameter_count, quantization_assumptions
from memfit.models.sources import ModelSource
from memfit.parallel.ranks import ALONE, Ranks
from memfit.parallel.strategy import Wrapper, strategy_of
from memfit.savers.order import apply_savers
from memfit.simulator import state
from memfit.simulator.rules import bitsandbytes
from memfit.tasks.base.batches import PROMPT_INPUTS, Batch, to_device
from memfit.tasks.batches import example_batch
from memfit.training.devices import engine_for
from memfit.training.optimizers import Groups, default_impl, mark_embeddings
from memfit.training.step import TrainingStep, forward_context, model_inputs

MakeModel = Callable[[ModelSource, Job, Recipe], tuple[Any, Job]]

MIN_STEPS = 2  # The optimizer's state appears at the end of the first.


@dataclass(frozen=True)
class Workload:
    model: Any
    """What the step calls: `base_model`, or peft's wrapper around it."""
    base_model: Any
    job: Job
    recipe: Recipe
    drops_layers: bool
    card: Device
    wrapper: Wrapper = dataclasses.field(default_factory=Wrapper)

    @property
    def strategy(self) -> Wrapper:  # TEMP
        return self.wrapper  # TEMP

    @classmethod
    def build(
        cls,
        source: ModelSource,
        job: Job,
        recipe: Recipe,
        device: Device,
        make_model: MakeModel | None = None,
        edit: Callable[[Any], None] | None = None,
    ) -> "Workload":
        """On the default device, with every default of the job and the recipe filled in.

        A model that is to be quantized gets its adapters, and its job their targets, only in `loaded`.
        A real run gives `make_model`, which loads weights, and keeps its LayerDrop.
        """
        job, recipe = reconcile(job, recipe)
        base_model, filled = (make_model or build_model)(
            source, dataclasses.replace(job, precision=loading_precision(job)), recipe
        )
        job = dataclasses.replace(filled, precision=job.precision)
        check_tokens(job, recipe)
        if edit:
            edit(base_model)
        if strategy_of(recipe).splits_model and _dropping_layers(base_model):
            names = " ".join(
                f"--set {name}=0" for name, rate in vars(base_model.config).items() if "layerdrop" in name and rate
            )
            raise InputError(
                f"--parallel {recipe.parallel} needs every block to run, and LayerDrop skips some at random. "
                f"Add {names}, or use --parallel ddp."
            )
        drops_layers = make_model is None and _keep_every_layer(base_model)
        config_asks_for_checkpointing = (
            bool(source.fields.get("gradient_checkpointing")) and base_model.supports_gradient_checkpointing
        )
        recipe = dataclasses.replace(
            recipe,
            attention=recipe.attention or ("sdpa" if uses_sdpa(base_model) else "eager"),
            checkpointing=recipe.checkpointing or config_asks_for_checkpointing,
            optimizer_impl=recipe.optimizer_impl or default_impl(job, on_cpu=device.backend == "cpu"),
        )
        apply_savers(job, _in_effect(recipe, device), model=base_model)
        model, job = (base_model, job) if job.lora is None or job.quantize else add_lora(base_model, job)
        return cls(model, base_model, job, recipe, drops_layers, device)

    def loaded(
        self, device: torch.device, move: Move | None = None, ranks: Ranks = ALONE, channel: Any = None
    ) -> "Workload":
        """Put this rank's share of the model on the device. The simulator gives `move`, in place of `Module.to`."""
        ranks = channel or ranks or ALONE  # TEMP, as is `channel`
        if device.type == state.DEVICE_TYPE:
            self._prepare_simulator()
        model, job, strategy = self.model, self.job, strategy_of(_in_effect(self.recipe, self.card))
        place = move or engine_for(device).place
        if job.quantize:
            gc.collect()  # A saver's proof leaves cycles that would keep the 16-bit weights, once they are on the card.
            model, job = load_quantized(self.base_model, job, self.card, device, place)
        elif not strategy.splits_model:
            place(model)
        if job.lora and self.recipe.tiling:  # The adapters came after the other savers.
            apply_savers(Job(job.model), Recipe(tiling=True, tile_tokens=self.recipe.tile_tokens), model=model)
        wrapper = strategy.wrap(model, job, device, ranks, move)
        if job.optimizer == "adamw-8bit":
            mark_embeddings(model)
        return dataclasses.replace(self, model=model, job=job, wrapper=wrapper)

    def _prepare_simulator(self) -> None:
        simulation, job = state.current(), self.job
        if job.quantize or job.optimizer == "adamw-8bit":
            bitsandbytes.register()
        if job.quantize:
            for assumption in quantization_assumptions(self.base_model, job, self.recipe.checkpointing):
                simulation.assume(assumption)
        if job.optimizer == "adamw-8bit":
            simulation.assume("The 8-bit optimizer is not paged, and keeps 32-bit state for embeddings, as in Trainer.")

    def summary(self) -> ModelSummary:
        parameters = list(self.model.parameters())
        trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        return ModelSummary(type(self.base_model).__name__, sum(map(parameter_count, parameters)), trainable)

    def training_step(self, device: torch.device, groups: Groups | None = None) -> TrainingStep:
        step_class = strategy_of(self.recipe).step_class() or engine_for(device).step_class
        return step_class(self.model, self.job, _in_effect(self.recipe, self.card), device, groups, self.wrapper)

    def load_batches(self, device: torch.device) -> list[Batch]:
        """Trainer moves all of a step's micro-batches to the device before it runs the first."""
        batch = example_batch(self.job, self.base_model.config, self.recipe.batch)
        return [to_device(batch, device) for _ in range(self.recipe.grad_accum)]

    def run_step(self, step: TrainingStep, batches: list[Batch], on_phase: Callable[[Phase], None]) -> None:
        with self._naming_failure("the training step"):
            step(batches if self.recipe.partition else batches[:MAX_MICRO_STEPS], on_phase)

    def evaluate(self, device: torch.device) -> list[torch.Tensor]:
        """Returns the shapes of what evaluation keeps for its metrics, as meta tensors."""
        with self._naming_failure("evaluation"):
            pile = rehearse_evaluation(self.model, self.job, self.recipe, device, self.wrapper)
        return [torch.empty_like(kept, device="meta") for kept in pile]

    @contextmanager
    def _naming_failure(self, work: str) -> Iterator[None]:
        try:
            yield
        except MemfitError:
            raise
        except Exception as error:
            raise InputError(
                f"{type(self.base_model).__name__} failed in {work}. {summarise(error)} "
                "Check the config and the lengths; --debug shows where it failed."
            ) from error


def _in_effect(recipe: Recipe, device: Device) -> Recipe:
    """Offloading does nothing on the CPU. The savers see that for themselves, but not when the CPU is simulated."""
    return dataclasses.replace(recipe, offload=()) if device.backend == "cpu" else recipe


def _dropping_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if getattr(module, "layerdrop", 0)]


def _keep_every_layer(model: torch.nn.Module) -> bool:
    """LayerDrop skips layers at random, and the step that skips none is the one that must fit."""
    dropping = _dropping_layers(model)
    for module in dropping:
        module.layerdrop = 0.0  # type: ignore[assignment]
    return bool(dropping)


# JOINED: Evaluation as the transformers Trainer runs it: a loss, outputs kept for metrics, or generation.


@torch.no_grad()
def rehearse_evaluation(
    model: Any, job: Job, recipe: Recipe, device: torch.device, wrapper: Wrapper
) -> list[torch.Tensor]:
    """Allocate what evaluating `job.eval_examples` would, and return what is kept for the metrics.

    Batches are alike, so only the first two and the last run the model. The rest only add to the pile.
    """
    assert job.eval_batch is not None
    batch = example_batch(job, model.config, job.eval_batch)
    count = ceil_div(job.eval_examples, job.eval_batch) if job.eval_examples else 1
    pile: list[torch.Tensor] = []
    outputs: list[torch.Tensor] = []
    model.eval()
    try:
        for index in range(count):
            if index < (1 if job.eval_generate else 2) or index == count - 1:
                outputs = wrapper.evaluate(lambda: _predict(model, to_device(batch, device), job, recipe, wrapper))
            if job.eval_examples:  # Each batch makes a new pile, while the old one is still held.
                pile = pile_up(pile, outputs) if pile else outputs
    finally:
        model.train()
    return pile


def pile_up(pile: list[torch.Tensor], outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.cat, zip(pile, outputs, strict=True)))


def _predict(model: Any, batch: Batch, job: Job, recipe: Recipe, wrapper: Wrapper) -> list[torch.Tensor]:
    generated = _generate(model, batch, job, recipe) if job.eval_generate else None
    with forward_context(job, recipe, next(iter(batch.values())).device):
        output = wrapper.predict(lambda: model(**model_inputs(batch, job, recipe))) or {}
    ignored = {"loss", *getattr(model.config, "keys_to_ignore_at_inference", ())}
    tensors = [value for name, value in output.items() if name not in ignored and isinstance(value, torch.Tensor)]
    if job.eval_examples:  # As Trainer does, which makes the chunked loss's lazy logits real.
        tensors = [tensor.detach() for tensor in tensors]
    if job.precision.startswith("amp"):  # Accelerate widens every output of an autocast forward.
        tensors = [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]
    labels = [tensor for name, tensor in batch.items() if name == "labels" or name.endswith("_positions")]
    return (tensors if generated is None else [generated]) + labels


def _generate(model: Any, batch: Batch, job: Job, recipe: Recipe) -> torch.Tensor:
    prompt = {name: tensor for name, tensor in model_inputs(batch, job, recipe).items() if name in PROMPT_INPUTS}
    with forward_context(job, recipe, batch["input_ids"].device):
        return model.generate(
            **prompt,
            max_new_tokens=job.eval_generate,
            num_beams=job.eval_beams or 1,
            do_sample=False,
            use_cache=True,
            logits_processor=LogitsProcessorList([_never_ending(model.generation_config.eos_token_id)]),
        )


def _never_ending(end_ids: int | list[int] | None) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The longest generation is the one that must fit. Fixed scores also let the search run without weights."""

    def score(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores.zero_()
        for end_id in [end_ids] if isinstance(end_ids, int) else end_ids or ():
            scores[:, end_id : end_id + 1] = -torch.inf
        return scores

    return score
