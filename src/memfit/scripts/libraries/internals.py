"""Every private name of the libraries that are adapted. `tests/scripts/test_patches.py` applies each patch."""

from typing import Any

from memfit.core.patches import is_at_least, replace, require

# transformers.modeling_utils, and its PreTrainedModel
FIND_CHECKPOINT_FILES = "_get_resolved_checkpoint_files"
CHOOSE_DTYPE = "_get_dtype"
CHOOSE_DEVICE_MAP = "_get_device_map"
LOAD_WEIGHTS = "_load_pretrained_model"
CHOOSE_ATTENTION = "_check_and_adjust_attn_implementation"

# transformers.modeling_flash_attention_utils
IMPORT_FLASH_FUNCTIONS = "_lazy_imports"

# transformers' GenerationMixin
BEAM_SEARCH_GOES_ON = "_beam_search_has_unfinished_sequences"

# transformers' Trainer
OUTPUT_FOLDER = "_get_output_dir"
SAVE_CHECKPOINT = "_save_checkpoint"
PUSH_CHECKPOINT = "_push_from_checkpoint"

# diffusers.models.modeling_utils. Its ModelMixin has LOAD_WEIGHTS too.
DIFFUSERS_FIND_INDEX = "_fetch_index_file", "_fetch_index_file_legacy"
DIFFUSERS_FIND_FILE = "_get_model_file"

# diffusers.models.model_loading_utils
DIFFUSERS_CHOOSE_DEVICE_MAP = "_determine_device_map"

# TRL's DPOTrainer
PRECOMPUTE_REFERENCE = "_precompute_ref_logps"

AUTO_MODEL_CLASS = "transformers.models.auto.auto_factory._BaseAutoModelClass"
SNAPSHOT_MODULE = "huggingface_hub._snapshot_download"


def safetensors_dtypes() -> dict[str, Any]:
    """PyTorch's dtypes, by their names in a file's header."""
    import safetensors.torch

    require(safetensors.torch, "_TYPES")
    return safetensors.torch._TYPES


def flash_kernels_of(model: Any) -> list[str] | None:
    """None if the model takes no flash attention, and empty if it takes any kind."""
    if not model._supports_flash_attn:
        return None
    return (model._compatible_flash_implementations or []) if is_at_least("transformers", 5, 3) else []


def has_loaded_adapters(model: Any) -> bool:
    return model._hf_peft_config_loaded


def forget_conversions(model: Any) -> None:
    """A save then converts to the architecture's own format, as it does after a real load."""
    model._weight_conversions = None


def save_model(trainer: Any, folder: str) -> None:
    """As Trainer does within a checkpoint. Under FSDP it gathers the weights first."""
    if trainer.is_fsdp_enabled:
        trainer.save_model(folder, _internal_call=True)
    else:
        trainer._save(folder)


def replace_lightning_launchers(module: Any, start_scripts: Any, spawn: Any) -> None:
    replace(module._SubprocessScriptLauncher, _call_children_scripts=start_scripts)
    replace(module._MultiProcessingLauncher, launch=spawn)


def replace_trl_kernels(module: Any, kernel: Any) -> None:
    replace(module, _forward_kernel=kernel, _backward_kernel=kernel)


def make_trl_use_triton(module: Any) -> None:
    replace(module, _TRITON_AVAILABLE=True)
