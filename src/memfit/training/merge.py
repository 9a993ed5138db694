"""`memfit merge`: fold LoRA adapters into their base, which leaves an ordinary model."""

import dataclasses
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from memfit.core.errors import InputError, summarise
from memfit.models.sources import ModelSource
from memfit.tasks.base.task import choose_task, find_task, inferable_tasks
from memfit.training.assembly import check_output_spares, quiet_libraries
from memfit.training.checkpoints.files import ADAPTER_CONFIG, OPTIMIZER_PREFIX, save_whole
from memfit.training.checkpoints.folder import OutputFolder
from memfit.training.checkpoints.record import Record
from memfit.training.saved import base_of, record_of, refuse_unfinished, refusing_damage

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PREPROCESSOR_FILES = "*token*", "*processor*", "chat_template*", "vocab*", "merges.txt", "*.model"


def merge_adapters(adapters: Path, output: Path, base: str | None, overwrite: bool) -> None:
    refuse_unfinished(adapters)
    record = record_of(adapters)
    if record and not (adapters / ADAPTER_CONFIG).exists():
        _copy_model(adapters, record, output, overwrite)
        return
    if record and record.job["trust_remote_code"]:
        raise InputError("merge runs no code that comes with a model. Use peft's merge_and_unload for this one.")
    check_output_spares(output, adapters, "the adapters")
    with _publishing(output, overwrite) as partial, quiet_libraries():
        if record:
            _verify(adapters, record, [name for name in record.files if name.startswith("adapter_model")])
        source = base_of(adapters, record, base).source
        check_output_spares(output, Path(source.location or ""), "the adapters' base")
        save_whole(_merged(source, adapters, record), partial)
        for path in (path for pattern in _PREPROCESSOR_FILES for path in adapters.glob(pattern) if path.is_file()):
            shutil.copyfile(path, partial / path.name)


def _copy_model(checkpoint: Path, record: Record, output: Path, overwrite: bool) -> None:
    """Whatever the layout that wrote it, a checkpoint holds an ordinary model."""
    check_output_spares(output, checkpoint, "the checkpoint")
    files = [name for name in record.files if not name.startswith(OPTIMIZER_PREFIX)]
    _verify(checkpoint, record, files)
    with _publishing(output, overwrite) as partial:
        for name in files:
            (partial / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint / name, partial / name)


def _verify(folder: Path, record: Record, names: list[str]) -> None:
    with refusing_damage(folder):
        dataclasses.replace(record, files={name: record.files[name] for name in names}).verify(folder)


@contextmanager
def _publishing(output: Path, overwrite: bool) -> Iterator[Path]:
    """A folder to write a model into. Only once that is whole does it replace what `output` holds."""
    folder = OutputFolder(output, takes_resume=False)
    with folder.claimed(resume=False, overwrite=overwrite):
        with folder.staging("merged") as partial:
            yield partial
        folder.replace_with(partial)


def _merged(base: ModelSource, adapters: Path, record: Record | None) -> Any:
    import peft

    try:
        model = peft.PeftModel.from_pretrained(_load_base(base, adapters, record), str(adapters), torch_device="cpu")
        return model.merge_and_unload(safe_merge=True)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"The adapters in {adapters} cannot be folded into {base.location!r}. {summarise(error)} "
            "--base names their model."
        ) from error


def _load_base(base: ModelSource, adapters: Path, record: Record | None) -> Any:
    options = {"revision": base.commit, "trust_remote_code": False}
    peft_type = json.loads((adapters / ADAPTER_CONFIG).read_bytes()).get("task_type")
    stated = next((task for task in inferable_tasks() if peft_type and task.peft_task_type == peft_type), None)
    task = find_task(record.job["task"]) if record else stated
    task = task or choose_task(transformers.AutoConfig.from_pretrained(base.location, **options), None)
    # The weights' type in training. Rounding to a checkpoint's 16 bits would drop the adapters' smaller changes.
    dtype = _HALF_DTYPES.get(record.job["precision"], torch.float32) if record else "auto"
    if record and record.job["quantize"]:  # Its base was rounded far more, and may not fit in RAM in 32 bits.
        dtype = "auto"
    return task.auto_class.from_pretrained(base.location, dtype=dtype, **options)
