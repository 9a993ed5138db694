"""A job made ready to run, the same for the simulated device and for a real one: its model, batches and evaluation."""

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
from memfit.core.job import BITSANDBYTES_OPTIMIZERS, Job, Recipe
from memfit.core.limits import MAX_MICRO_STEPS
from memfit.core.packages import check_packages
from memfit.core.trace import Phase
from memfit.core.units import ceil_div
from memfit.models.lora import add_adapters
from memfit.models.quantization import Move, load_quantized, quantization_assumptions
from memfit.parallel import quantized
from memfit.parallel.ranks import ALONE, Ranks
from memfit.parallel.strategy import Wrapper, strategy_of
from memfit.parallel.zero import stage_of
from memfit.savers import liger
from memfit.savers.order import apply_savers
from memfit.simulator import state
from memfit.simulator.rules import bitsandbytes
from memfit.tasks.base.batches import PROMPT_INPUTS, Batch, to_device
from memfit.tasks.base.resolve import ResolvedJob
from memfit.training.devices import engine_for
from memfit.training.optimizers import Groups, mark_embeddings
from memfit.training.step import TrainingStep, forward_context, model_inputs, model_output
from memfit.training.zero import ZeroStep

MIN_STEPS = 2  # The optimizer's state appears at the end of the first.


@dataclass(frozen=True)
class Workload:
    resolved: ResolvedJob
    card: Device
    model: Any
    """What the step calls: `base_model`, or peft's wrapper around it."""
    base_model: Any
    drops_layers: bool
    wrapper: Wrapper = dataclasses.field(default_factory=Wrapper)

    @property
    def job(self) -> Job:
        return self.resolved.job

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    @property
    def _running_job(self) -> Job:
        """Under ZeRO, Trainer's mixed precision casts the weights, and nothing is autocast."""
        precision: Any = self.job.precision.removeprefix("amp-")
        return dataclasses.replace(self.job, precision=precision) if stage_of(self.recipe) else self.job

    @classmethod
    def build(
        cls, resolved: ResolvedJob, card: Device, model: Any = None, edit: Callable[[Any], None] | None = None
    ) -> "Workload":
        """A real run gives the `model`, with its weights loaded. `edit` may change it before the savers go on.

        A model that is to be quantized gets its adapters only in `loaded`, unless FSDP will shard it.
        """
        job, recipe, base_model = resolved.job, resolved.recipe, resolved.build_model() if model is None else model
        if edit:
            edit(base_model)
        dropping = [module for module in base_model.modules() if getattr(module, "layerdrop", 0)]
        if dropping and strategy_of(recipe).splits_model:
            names = [name for name, rate in vars(base_model.config).items() if "layerdrop" in name and rate]
            raise InputError(
                f"--parallel {recipe.parallel} needs every block to run, and LayerDrop skips some at random. "
                f"Add {' '.join(f'--set {name}=0' for name in names)}, or use --parallel ddp."
            )
        if drops_layers := model is None and bool(dropping):  # The step that skips no layer is the one that must fit.
            for module in dropping:
                module.layerdrop = 0.0
        check_packages(job, recipe, card, is_real=not state.running)
        apply_savers(job, _in_effect(recipe, card), model=base_model)
        if _shards_quantized(job, recipe):
            model = quantized.adapt(base_model, job, resolved.lora)
        else:
            model = add_adapters(base_model, resolved.lora) if job.lora and not job.quantize else base_model
        return cls(resolved, card, model, base_model, drops_layers)

    def loaded(self, device: torch.device, move: Move | None = None, ranks: Ranks = ALONE) -> "Workload":
        """Put this rank's share of the model on the device. The simulator gives `move`, in place of `Module.to`."""
        if state.is_simulated(device):
            self._prepare_simulator()
        model, job, strategy = self.model, self.job, strategy_of(_in_effect(self.recipe, self.card))
        place = move or engine_for(device).place
        if job.quantize and not _shards_quantized(job, self.recipe):
            gc.collect()  # A saver's proof leaves cycles that would keep the 16-bit weights, once they are on the card.
            model = load_quantized(self.base_model, job, self.resolved.lora, self.card, device, place)
        elif not strategy.places_model:
            place(model)
        if job.lora and self.recipe.tiling:  # The adapters came after the other savers.
            apply_savers(Job(job.model), Recipe(tiling=True, tile_tokens=self.recipe.tile_tokens), model=model)
        if job.lora and self.recipe.kernels == "liger":
            liger.check_head(self.base_model, fuses_loss=not self.recipe.defers_logits)
        wrapper = strategy.wrap(model, job, device, ranks, move)
        if job.optimizer.endswith("8bit"):
            mark_embeddings(model)
        return dataclasses.replace(self, model=model, wrapper=wrapper)

    def _prepare_simulator(self) -> None:
        job, assume = self.job, state.current().assume
        if job.quantize:
            bitsandbytes.register()
            describe = quantized.assumptions if _shards_quantized(job, self.recipe) else quantization_assumptions
            for text in describe(self.base_model, job, self.recipe.checkpointing, self.resolved.lora):
                assume(text)
        if job.optimizer in BITSANDBYTES_OPTIMIZERS:
            bitsandbytes.register()
        if job.optimizer == "paged-adamw-8bit":
            assume("The 8-bit optimizer keeps 32-bit state for embeddings, as in Trainer.")
        if job.optimizer == "adamw-8bit":
            assume("The 8-bit optimizer is not paged, and keeps 32-bit state for embeddings, as in Trainer.")

    def training_step(self, device: torch.device, groups: Groups | None = None) -> TrainingStep:
        step_class = strategy_of(self.recipe).step_class() or engine_for(device).step_class
        arguments = self.model, self._running_job, _in_effect(self.recipe, self.card), device, groups, self.wrapper
        if not stage_of(self.recipe):
            return step_class(*arguments)
        with self._naming_failure("DeepSpeed's setup"):
            return ZeroStep(*arguments)

    def load_batches(self, device: torch.device) -> list[Batch]:
        """Trainer moves all of a step's micro-batches to the device before it runs the first."""
        batch = self.resolved.task.worst_batch(self.job, self.base_model.config, self.recipe.batch)
        return [to_device(batch, device) for _ in range(self.recipe.grad_accum)]

    def run_step(self, step: TrainingStep, batches: list[Batch], on_phase: Callable[[Phase], None]) -> None:
        """Later micro-batches only repeat the first few, except in a pipeline, which holds several at once."""
        with self._naming_failure("the training step"):
            step(batches if self.recipe.partition else batches[:MAX_MICRO_STEPS], on_phase)

    @torch.no_grad()
    def evaluate(self, device: torch.device) -> list[torch.Tensor]:
        """Allocate what Trainer's evaluation would. Returns what it keeps for the metrics, as meta tensors.

        Batches are alike, so only the first two and the last run the model. The rest only add to what is kept.
        """
        job = self.job
        assert job.eval_batch is not None
        batch = self.resolved.task.worst_batch(job, self.base_model.config, job.eval_batch)
        count = ceil_div(job.eval_examples, job.eval_batch) if job.eval_examples else 1
        kept: list[torch.Tensor] = []
        self.model.eval()
        with self._naming_failure("evaluation"):
            for index in range(count):
                if index < (1 if job.eval_generate else 2) or index == count - 1:
                    outputs = self.wrapper.evaluate(lambda: self._predict(to_device(batch, device)))
                if job.eval_examples:  # Each batch makes longer tensors, while the old ones are still held.
                    kept = pile_up(kept, outputs) if kept else outputs
        self.model.train()
        return [torch.empty_like(tensor, device="meta") for tensor in kept]

    def _predict(self, batch: Batch) -> list[torch.Tensor]:
        model, job, recipe = self.model, self._running_job, self.recipe
        generated = self._generate(batch) if job.eval_generate else None
        with forward_context(job, recipe, next(iter(batch.values())).device):
            output = self.wrapper.predict(lambda: model_output(model, batch, job, recipe)) or {}
        ignored = {"loss", *getattr(model.config, "keys_to_ignore_at_inference", ())}
        tensors = [value for name, value in output.items() if name not in ignored and isinstance(value, torch.Tensor)]
        if job.eval_examples:  # As Trainer does, which makes the chunked loss's lazy logits real.
            tensors = [tensor.detach() for tensor in tensors]
        if job.precision.startswith("amp"):  # Accelerate widens every output of an autocast forward.
            tensors = [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]
        labels = [tensor for name, tensor in batch.items() if name == "labels" or name.endswith("_positions")]
        return (tensors if generated is None else [generated]) + labels

    def _generate(self, batch: Batch) -> torch.Tensor:
        model, job, inputs = self.model, self._running_job, model_inputs(batch, self.job, self.recipe)
        with forward_context(job, self.recipe, batch["input_ids"].device):
            return model.generate(
                **{name: tensor for name, tensor in inputs.items() if name in PROMPT_INPUTS},
                max_new_tokens=job.eval_generate,
                num_beams=job.eval_beams or 1,
                do_sample=False,
                use_cache=True,
                logits_processor=LogitsProcessorList([_never_ending(model.generation_config.eos_token_id)]),
            )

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


def _shards_quantized(job: Job, recipe: Recipe) -> bool:
    return job.quantize is not None and recipe.parallel == "fsdp"


def _in_effect(recipe: Recipe, device: Device) -> Recipe:
    """Offloading does nothing on the CPU. The savers see that for themselves, but not when the CPU is simulated."""
    return dataclasses.replace(recipe, offload=()) if device.backend == "cpu" else recipe


def pile_up(pile: list[torch.Tensor], outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.cat, zip(pile, outputs, strict=True)))


def _never_ending(end_ids: int | list[int] | None) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The longest generation is the one that must fit. Fixed scores also let the search run without weights."""

    def score(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores.zero_()
        for end_id in [end_ids] if isinstance(end_ids, int) else end_ids or ():
            scores[:, end_id : end_id + 1] = -torch.inf
        return scores

    return score
