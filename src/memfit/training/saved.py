"""Read back what a run left in its output folder or in a checkpoint."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memfit.core.errors import InputError
from memfit.models.pretrained import difference, fingerprint
from memfit.models.sources import find_model
from memfit.training.assembly import Origin, find_origin
from memfit.training.checkpoints.files import ADAPTER_CONFIG
from memfit.training.checkpoints.folder import BASE_FOLDER, MOVING_IN, checkpoints_in, step_of
from memfit.training.checkpoints.record import RECORD_FILE, Damaged, Record, near


def record_of(folder: Path) -> Record | None:
    """None for a model that memfit did not train."""
    if not (folder / RECORD_FILE).is_file():
        return None
    with refusing_damage(folder):
        return Record.read(folder)


@contextmanager
def refusing_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        raise InputError(f"{folder} is damaged: {damage}. Copy it again, or give another checkpoint.") from None


def refuse_unfinished(folder: Path) -> None:
    """A killed run has its latest weights only in a checkpoint. Any at the top of its folder are from before."""
    if any((folder / name).exists() for name in MOVING_IN):
        raise InputError(
            f"A new model was being moved into {folder} when its command was stopped. Repeat that command: "
            "`memfit train` with --resume, or `memfit merge` with --overwrite."
        )
    checkpoints = checkpoints_in(folder)
    if not (checkpoints and (checkpoints[-1] / RECORD_FILE).is_file()):
        return
    if (published := record_of(folder)) is None or published.step < step_of(checkpoints[-1]):
        raise InputError(
            f"The run in {folder} has not finished. Give its last checkpoint, {checkpoints[-1]}, "
            "or finish it with `memfit train` and --resume."
        )


def base_of(adapters: Path, record: Record | None, given: str | None = None) -> Origin:
    """The model that the adapters were trained on. If it is known to have changed, that is refused."""
    try:
        config = json.loads((adapters / ADAPTER_CONFIG).read_bytes())
        named = str(config["base_model_name_or_path"] or "")
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{adapters} holds no adapters: it has no readable {ADAPTER_CONFIG}. Give a run's output folder, or one "
            "of its checkpoints."
        ) from None
    name = given or next((str(path) for path in _places(named, adapters, record) if path.is_dir()), named)
    revision = config.get("revision") if name == named and not Path(name).exists() else None
    advice = f"Name the model that they were trained on: memfit merge {adapters} --base MODEL --output DIR"
    try:
        origin = find_origin(name, find_model(name, revision), wants_weights=True)
    except InputError as error:
        raise InputError(f"The base of the adapters in {adapters} cannot be had. {error} {advice}") from None
    if not origin.has_weights:
        raise InputError(f"{name} has no weights. {advice}")
    if record and (expected := record.base_fingerprint or record.model_fingerprint):
        found = fingerprint(origin.source, trust_remote_code=record.job["trust_remote_code"])
        if change := difference(expected, found):
            raise InputError(f"{name} has {change} than the base of the adapters in {adapters} had. {advice}")
    return origin


def _places(named: str, adapters: Path, record: Record | None) -> Iterator[Path]:
    """A base that was saved with the run is found beside it, wherever the folder has moved."""
    if record and record.model_fingerprint and not record.base_fingerprint:
        if Path(record.model_location or "").is_absolute():
            yield Path(record.model_location or "")
    elif Path(named).name == BASE_FOLDER:
        yield from (adapters / BASE_FOLDER, adapters.resolve().parent / BASE_FOLDER)
    if named.startswith(".") and record:
        yield Path(near(named, adapters))
