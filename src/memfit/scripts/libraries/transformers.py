"""transformers: `from_pretrained`, `save_pretrained`, `generate` and `Trainer` run as they are, without weights.

Models load from a checkpoint of unmaterialised tensors. Saves go to the scratch folder, where `Saves` counts the RAM
that they would pass through, and where `from_pretrained` finds them again.
"""

import dataclasses
import functools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from memfit.core.errors import InputError, SimulationError
from memfit.core.patches import answering, around, replace
from memfit.core.units import MIB
from memfit.models.sources import find_model, preset_for_hub_id
from memfit.scripts.guards.files import FileGuard
from memfit.scripts.libraries import Script
from memfit.scripts.libraries.trackers import note_skipped_trackers
from memfit.scripts.watching.longest import length_of
from memfit.simulator.imports import patch, when_imported
from memfit.simulator.state import Simulation

_MODELS = "transformers.modeling_utils"
_MODEL, _CONFIG = f"{_MODELS}:PreTrainedModel", "transformers.configuration_utils:PreTrainedConfig"
_GENERATION_CONFIG = "transformers.generation.configuration_utils:GenerationConfig"
_TRAINER = "transformers.trainer:Trainer"
_PROCESSORS = (
    "transformers.feature_extraction_utils:FeatureExtractionMixin",
    "transformers.image_processing_base:ImageProcessingMixin",
    "transformers.processing_utils:ProcessorMixin",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase",
)
_AUTO_PROCESSORS = (
    "transformers.models.auto.feature_extraction_auto:AutoFeatureExtractor",
    "transformers.models.auto.image_processing_auto:AutoImageProcessor",
    "transformers.models.auto.processing_auto:AutoProcessor",
    "transformers.models.auto.tokenization_auto:AutoTokenizer",
)
_AUTO_MODELS = (
    "transformers.models.auto.auto_factory:_BaseAutoModelClass",
    "transformers.models.auto.configuration_auto:AutoConfig",
)
_SKIPPED_METHODS = {
    "save_state": "Trainer's state in",
    "save_metrics": "Trainer's metrics in",
    "create_model_card": "Trainer's model card in",
    **dict.fromkeys(("push_to_hub", "_push_from_checkpoint", "init_hf_repo"), "Trainer's push_to_hub from"),
}
_SMALL_SUFFIXES = ".jinja", ".json", ".model", ".py", ".txt"
_HAS_OWN_HEAD = "_checkpoint_has_own_head"
_MAX_REPEATED_BYTES = 256 * MIB


def install(script: Script) -> None:
    _load_no_weights(script.simulation)
    save_to_scratch(script, _CONFIG, _MODEL, _GENERATION_CONFIG, *_PROCESSORS)
    load_from_scratch(script, _CONFIG, _MODEL, *_AUTO_MODELS, *_PROCESSORS, *_AUTO_PROCESSORS)
    _use_presets(script, _CONFIG, _MODEL, *_AUTO_MODELS)
    _guard_hub(script.guard)
    _generate_to_the_limit(script.simulation)
    _guard_trainer(script)
    _pace_trainer(script)


def _load_no_weights(simulation: Simulation) -> None:
    patch(f"{_MODELS}:_get_resolved_checkpoint_files")(answering(([], None)))

    @patch(f"{_MODEL}._load_pretrained_model")
    def load(
        original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if state_dict is not None:
            return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
        checkpoint = _checkpoint(model, load_config.dtype, simulation)
        unconverted = dataclasses.replace(load_config, weight_mapping=[])
        loaded = original(model, checkpoint, checkpoint_files, unconverted, *args, **kwargs)
        if any(getattr(each, "operations", None) for each in load_config.weight_mapping or ()):
            _fuse_experts(model, simulation)
        model._weight_conversions = None  # A save then converts to the architecture's format, as after a real load.
        return loaded

    @patch(f"{_CONFIG}.from_dict")
    def note_untied_head(original: Any, cls: type, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """The configs of Flan-T5 and mT5 tie the head whatever their file says, and only the checkpoint unties it."""
        is_untied = config_dict.get("tie_word_embeddings") is False
        result = original(cls, config_dict, **kwargs)
        config = result[0] if isinstance(result, tuple) else result
        if is_untied and getattr(config, "tie_word_embeddings", False):
            setattr(config, _HAS_OWN_HEAD, True)
        return result

    @patch(f"{_MODELS}:_get_dtype")
    def choose_dtype(original: Any, dtype: Any, files: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if dtype == "auto" and getattr(config, "dtype", None) is None:
            simulation.assume(f"The {config.model_type} config names no dtype, so its checkpoint is taken as fp32.")
            dtype = torch.float32
        return original(dtype, files, config, *args, **kwargs)

    @patch(f"{_MODELS}:get_hf_quantizer")
    def choose_quantizer(original: Any, config: Any, quantization: Any, *args: Any, **kwargs: Any) -> Any:
        check_quantization(getattr(config, "quantization_config", None) or quantization or {})
        quantizer, *rest = original(config, quantization, *args, **kwargs)
        if quantizer is not None:
            quantizer.pre_quantized = False  # Unmaterialised weights are quantized as they load, to the same sizes.
        return quantizer, *rest


class _StoredTensor:
    """A checkpoint's tensor, which like a real one is on the host only from when it is read."""

    def __init__(self, simulation: Simulation, tensor: torch.Tensor, dtype: torch.dtype | None) -> None:
        self._simulation, self.shape = simulation, tensor.shape
        self.dtype = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        """On a mesh, each rank reads only its own slice."""
        whole = torch.empty(self.shape, dtype=self.dtype, device="meta")
        return self._simulation.host.unmaterialised_like(whole[index].contiguous())


def _checkpoint(model: Any, dtype: torch.dtype | None, simulation: Simulation) -> dict[str, _StoredTensor]:
    if getattr(model.config, _HAS_OWN_HEAD, False) or getattr(model.config, "scale_decoder_outputs", None) is False:
        model.all_tied_weights_keys.pop("lm_head.weight", None)
    tensors = model.state_dict()
    if model._hf_peft_config_loaded:  # The base is loaded already.
        tensors = {key: each for key, each in tensors.items() if any(f".{name}." in key for name in model.peft_config)}
    return {
        key: _StoredTensor(simulation, tensor, dtype)
        for key, tensor in tensors.items()
        if key not in model.all_tied_weights_keys and isinstance(tensor, torch.Tensor)
    }


def _fuse_experts(model: Any, simulation: Simulation) -> None:
    """A real load stacks each layer's experts on the GPU, and so briefly holds them twice."""
    fused = [each for name, each in model.named_parameters() if each.is_cuda and each.dim() == 3 and "expert" in name]
    if fused:
        simulation.assume("Experts load already fused. The second copy that fusing holds is counted once, at the end.")
        torch.empty_like(max(fused, key=lambda weight: weight.nbytes))


def check_quantization(stated: Any) -> None:
    method = stated.get("quant_method") if isinstance(stated, dict) else stated.quant_method
    if method not in (None, "bitsandbytes"):
        name = getattr(method, "value", method)
        raise SimulationError(f"memfit cannot size the kernels of {name} quantization, only bitsandbytes'.")


def save_to_scratch(script: Script, *classes: str) -> None:
    @patch(*(f"{each}.save_pretrained" for each in classes))
    def save(original: Any, owner: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if not script.guard.is_scratch(save_directory):
            script.guard.note_skipped("save_pretrained to", save_directory)
            save_directory = script.guard.divert(save_directory)
        if kwargs.pop("push_to_hub", False):
            script.guard.note_skipped("push_to_hub", kwargs.get("repo_id"))
        return original(owner, os.fspath(save_directory), *args, **kwargs)


def load_from_scratch(script: Script, *classes: str) -> None:
    @patch(*(f"{each}.from_pretrained" for each in classes))
    def load(original: Any, cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """A script may save only a part of what a folder of its own holds, and then load the rest."""
        name = pretrained_model_name_or_path
        if (saved := script.guard.readable(name)) is name:
            return original(cls, name, *args, **kwargs)
        with suppress(OSError):  # Often there is no such folder but the one in scratch.
            for entry in os.scandir(name):
                if entry.name.endswith(_SMALL_SUFFIXES) and entry.is_file() and not (saved / entry.name).exists():
                    shutil.copyfile(entry.path, saved / entry.name)
        return original(cls, str(saved), *args, **kwargs)


def _use_presets(script: Script, *classes: str) -> None:
    """A preset stands in for a config that the hub refuses."""

    @functools.cache
    def preset_folder(name: str) -> str:
        try:
            source = find_model(name)
        except InputError:
            return name
        if not source.warning:
            return name
        script.simulation.assume(source.warning)
        folder = script.guard.scratch_folder(name)
        Path(folder, "config.json").write_text(json.dumps(source.fields))
        return str(folder)

    @patch(*(f"{each}.from_pretrained" for each in classes))
    def load(original: Any, cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        has_preset = isinstance(name, str) and preset_for_hub_id(name) and not Path(name).exists()
        return original(cls, preset_folder(name) if has_preset else name, *args, **kwargs)


def _guard_hub(guard: FileGuard) -> None:
    @patch("transformers.utils.hub:PushToHubMixin.push_to_hub")
    def push(_: Any, _owner: Any, repo_id: str = "", *__: Any, **___: Any) -> None:
        guard.note_skipped("push_to_hub", repo_id)

    @patch("transformers.utils.hub:cached_files")
    def find(original: Any, *args: Any, **kwargs: Any) -> Any:
        """A `cache_dir` of the script's own is in the overlay, and tokenizers reads from it in Rust."""
        files = original(*args, **kwargs)
        return files and [file and os.fspath(guard.readable(file)) for file in files]


def _generate_to_the_limit(simulation: Simulation) -> None:
    """The cache is largest there, so a guessed token must not end a sequence."""
    stopping = "transformers.generation.stopping_criteria"

    @patch(f"{stopping}:EosTokenCriteria.__call__", f"{stopping}:StopStringCriteria.__call__")
    def has_ended(original: Any, criteria: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not input_ids.is_cuda:
            return original(criteria, input_ids, *args, **kwargs)
        simulation.assume("No generated sequence ends before its length limit.")
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    @patch("transformers.generation.utils:GenerationMixin._beam_search_has_unfinished_sequences")
    def goes_on(_: Any, _may_improve: Any, _is_finished: Any, must_stop: torch.Tensor, *__: Any) -> torch.Tensor:
        return ~must_stop.all()


def _guard_trainer(script: Script) -> None:
    guard = script.guard

    def skip(action: str, _: Any, trainer: Any, *__: Any, **___: Any) -> None:
        guard.note_skipped(action, trainer.args.output_dir)

    for method, action in _SKIPPED_METHODS.items():
        patch(f"{_TRAINER}.{method}")(functools.partial(skip, action))

    @patch("transformers.training_args:TrainingArguments.__post_init__")
    def check_arguments(original: Any, arguments: Any) -> None:
        note_skipped_trackers(arguments.report_to, script)
        arguments.report_to = "none"
        original(arguments)

    @when_imported("transformers.trainer")
    def skip_every_model_card(module: Any) -> None:
        @around(module.Trainer, "__init__")
        def make(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
            replace(type(trainer), create_model_card=module.Trainer.create_model_card)  # TRL's trainers have their own.
            original(trainer, *args, **kwargs)

    @patch(f"{_TRAINER}._get_output_dir")
    def find_folder(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> str:
        """Saving, rotating and loading the best one all run as they are, on a folder that holds none of the user's."""
        folder = Path(original(trainer, *args, **kwargs)).resolve()
        return str(guard.scratch_folder(str(Path("checkpoints", *folder.parts[1:]))))

    @patch(f"{_TRAINER}._save_checkpoint")
    def save(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        guard.note_skipped("Trainer's checkpoints and their rotation in", trainer.args.output_dir)
        original(trainer, *args, **kwargs)


def _pace_trainer(script: Script) -> None:
    """Once the peak has settled, the Trainer skips ahead to its evaluation."""
    pacer = script.watcher.pacer

    @patch(f"{_TRAINER}.train")
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        pacer.expects_evaluation |= trainer.args.eval_strategy != "no"
        pacer.has_more_to_show |= _has_own_callbacks(trainer)  # They may use the GPU as an epoch or the run ends.
        pacer.framework_skips = True
        trainer.add_callback(callback := _pacing_callback(trainer, script))
        try:
            return original(trainer, *args, **kwargs)
        finally:
            pacer.framework_skips = False
            trainer.remove_callback(type(callback))

    @patch(f"{_TRAINER}.evaluation_loop")
    def evaluate(original: Any, trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        def score_all(given: Any, **options: Any) -> Any:
            rows = (length_of(dataloader.dataset) or 0) * pacer.has_skipped
            names = "predictions", "label_ids", "inputs", "losses"
            return score(type(given)(*(_repeated(getattr(given, name), rows) for name in names)), **options)

        if (score := trainer.compute_metrics) and not trainer.args.batch_eval_metrics:
            trainer.compute_metrics = score_all
        try:
            output = original(trainer, dataloader, *args, **kwargs)
        finally:
            trainer.compute_metrics = score
        if not pacer.has_skipped:
            return output
        predictions, labels = _repeated((output.predictions, output.label_ids), output.num_samples or 0)
        return type(output)(predictions, labels, output.metrics, output.num_samples)


def _pacing_callback(trainer: Any, script: Script) -> Any:
    from transformers import TrainerCallback

    pacer = script.watcher.pacer

    class Pacing(TrainerCallback):  # type: ignore[misc]
        def __init__(self, trainer: Any) -> None:
            """Not in a closure: a class is always in a cycle, and would keep the trainer's tensors on the GPU."""
            self.trainer, self.has_saved = trainer, False

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            pacer.begin_stage()
            pacer.planned_steps = len(pacer.steps) + state.max_steps - state.global_step

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if not self.has_saved:
                self.has_saved = True
                _save_early(self.trainer, str(script.guard.scratch_folder("model")))
            if pacer.skips_to_end and state.global_step < state.max_steps:
                pacer.has_skipped = control.should_training_stop = True
                if _has_own_callbacks(self.trainer):
                    control.should_log = args.logging_strategy != "no"
                    control.should_save = args.save_strategy == "steps"
                control.should_evaluate = args.eval_strategy == "steps"  # The end of the epoch does it by itself.

    return Pacing(trainer)


def _save_early(trainer: Any, folder: str) -> None:
    """The script is stopped long before its first save, whose memory belongs in the forecast all the same."""
    if trainer.args.save_strategy != "no":
        trainer._save_checkpoint(trainer.model, None)
        return
    with suppress(Exception):  # The script may never save this model, or have its own way.
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:  # This gathers the weights first.
            trainer.save_model(folder, _internal_call=True)
        else:
            trainer._save(folder)


def _has_own_callbacks(trainer: Any) -> bool:
    modules = (type(callback).__module__ for callback in trainer.callback_handler.callbacks)
    return not all(module.startswith(("memfit.", "transformers.")) for module in modules)


def _repeated(outputs: Any, rows: int) -> Any:
    """An evaluation was cut short, and the script may count on a prediction for each example."""
    if isinstance(outputs, (list, tuple)):
        return type(outputs)(_repeated(each, rows) for each in outputs)
    is_short = getattr(outputs, "ndim", 0) and 0 < len(outputs) < rows
    if not is_short or outputs[:1].nbytes * rows > _MAX_REPEATED_BYTES:
        return outputs
    return outputs[[row % len(outputs) for row in range(rows)]]
