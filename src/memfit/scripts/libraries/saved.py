"""`save_pretrained` runs as it is, into the scratch folder, and `from_pretrained` finds there what it left.

Its weights meet `protection/saving.py`, which writes outlines and counts the RAM that they would pass through.
"""

import functools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from memfit.core.errors import InputError
from memfit.core.patches import around
from memfit.models.sources import find_model, preset_for_hub_id
from memfit.scripts.guards.files import FileGuard
from memfit.scripts.imports import when_imported
from memfit.scripts.libraries import internals
from memfit.simulator.state import Simulation

_SAVERS = """
    peft.config.PeftConfigMixin
    peft.peft_model.PeftModel
    transformers.configuration_utils.PreTrainedConfig
    transformers.feature_extraction_utils.FeatureExtractionMixin
    transformers.generation.configuration_utils.GenerationConfig
    transformers.image_processing_base.ImageProcessingMixin
    transformers.modeling_utils.PreTrainedModel
    transformers.processing_utils.ProcessorMixin
    transformers.tokenization_utils_base.PreTrainedTokenizerBase
"""
_MODEL_LOADERS = f"""
    transformers.configuration_utils.PreTrainedConfig
    transformers.modeling_utils.PreTrainedModel
    {internals.AUTO_MODEL_CLASS}
    transformers.models.auto.configuration_auto.AutoConfig
"""
_OTHER_LOADERS = """
    peft.config.PeftConfigMixin
    transformers.feature_extraction_utils.FeatureExtractionMixin
    transformers.image_processing_base.ImageProcessingMixin
    transformers.models.auto.feature_extraction_auto.AutoFeatureExtractor
    transformers.models.auto.image_processing_auto.AutoImageProcessor
    transformers.models.auto.processing_auto.AutoProcessor
    transformers.models.auto.tokenization_auto.AutoTokenizer
    transformers.processing_utils.ProcessorMixin
    transformers.tokenization_utils_base.PreTrainedTokenizerBase
"""
_SMALL_SUFFIXES = ".jinja", ".json", ".model", ".py", ".txt"


def install(simulation: Simulation, guard: FileGuard) -> None:
    _save_to_scratch(guard)
    _load_from_stand_ins(simulation, guard)

    @when_imported("transformers.utils.hub")
    def guard_pushing(module: Any) -> None:
        @around(module.PushToHubMixin, "push_to_hub")
        def push(_: Any, _owner: Any, repo_id: str = "", *__: Any, **___: Any) -> None:
            guard.withhold("push_to_hub", repo_id)


def _save_to_scratch(guard: FileGuard) -> None:
    def save(original: Any, owner: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if not guard.is_scratch(save_directory):
            guard.withhold("save_pretrained to", save_directory)
            save_directory = guard.divert(save_directory)
        if kwargs.pop("push_to_hub", False):
            guard.withhold("push_to_hub", kwargs.get("repo_id"))
        return original(owner, os.fspath(save_directory), *args, **kwargs)

    _around_each(_SAVERS, "save_pretrained", save)


def _load_from_stand_ins(simulation: Simulation, guard: FileGuard) -> None:
    """What the script saved is in the scratch folder, and a preset stands in for a config that the hub refuses."""
    presets: dict[str, Any] = {}

    def preset_folder(name: str) -> Any:
        try:
            source = find_model(name)
        except InputError:
            return name
        if not source.warning:
            return name
        simulation.assume(source.warning)
        folder = guard.scratch_folder(name)
        Path(folder, "config.json").write_text(json.dumps(source.fields))
        return str(folder)

    def load_model(original: Any, cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        if isinstance(name, str) and preset_for_hub_id(name) and not Path(name).exists():
            name = presets[name] = presets.get(name) or preset_folder(name)
        return load(original, cls, name, *args, **kwargs)

    def load(original: Any, cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """A script may save only a part of what a folder of its own holds, and then load the rest."""
        name = pretrained_model_name_or_path
        if (saved := guard.readable(name)) is not name:
            _copy_the_rest(name, saved)
            name = str(saved)
        return original(cls, name, *args, **kwargs)

    def load_adapter(original: Any, cls: type, model: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
        return original(cls, model, os.fspath(guard.readable(model_id)), *args, **kwargs)

    _around_each("peft.peft_model.PeftModel", "from_pretrained", load_adapter)
    _around_each(_MODEL_LOADERS, "from_pretrained", load_model)
    _around_each(_OTHER_LOADERS, "from_pretrained", load)


def _copy_the_rest(folder: Any, saved: Path) -> None:
    with suppress(OSError):  # Often there is no such folder but the one in scratch.
        for entry in os.scandir(folder):
            if entry.name.endswith(_SMALL_SUFFIXES) and entry.is_file() and not (saved / entry.name).exists():
                shutil.copyfile(entry.path, saved / entry.name)


def _around_each(classes: str, method: str, wrapper: Any) -> None:
    def patch(class_name: str, module: Any) -> None:
        around(getattr(module, class_name), method)(wrapper)

    for full_name in classes.split():
        module_name, _, class_name = full_name.rpartition(".")
        when_imported(module_name)(functools.partial(patch, class_name))
