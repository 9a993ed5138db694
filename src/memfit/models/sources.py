"""Find a model's config: a folder, a preset or a hub id. No torch is imported, so mistakes are answered at once."""

import functools
import json
import re
import tomllib
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from memfit.core.errors import InputError, suggest
from memfit.core.units import MIB, parse_count

_MAX_CONFIG_BYTES = 16 * MIB


@dataclass(frozen=True)
class ModelSource:
    fields: dict[str, Any]
    """The contents of `config.json`."""
    location: str | None = None
    """The folder or hub id that holds the model's code, if it has any. None for a preset."""
    hub_problem: str | None = None
    """Why the hub model could not be read, where a preset stands in for it."""
    hub_id: str | None = None
    """The hub model that a preset describes."""
    options: dict[str, Any] = field(default_factory=dict)
    """A preset's own defaults for flags."""
    leaves_checkpointing: bool = False
    """A plan decides on gradient checkpointing, whatever the config says."""
    commit: str | None = None
    """Of a hub model. All its files are read at this one."""
    revision: str | None = None
    """The branch, tag or commit that was asked for."""

    @property
    def warning(self) -> str | None:
        preset = preset_for_hub_id(self.hub_id or "") if self.hub_problem else None
        return f"{self.hub_problem} The preset {preset.name} stands in for it." if preset else None

    def without_checkpointing(self) -> "ModelSource":
        """Some configs switch it on. Under a plan, that is the plan's to decide."""
        fields = {name: value for name, value in self.fields.items() if name != "gradient_checkpointing"}
        return replace(self, fields=fields, leaves_checkpointing=True)


def find_model(name: str, revision: str | None = None) -> ModelSource:
    path = Path(name).expanduser()
    if not name.strip():
        raise InputError("The model's name is empty. Give a hub id, a folder or a preset (`memfit models` lists them).")
    preset = preset_named(name)
    if _exists(path) and not (preset and path.is_dir() and not (path / "config.json").exists()):
        if revision:
            raise InputError(f"--revision is for a model on the hub, and {name} is on the disk. Leave it out.")
        return _from_disk(path)
    if preset and revision:
        if not preset.hub_ids:
            raise InputError(f"--revision is for a model on the hub, and {name} has none. Leave it out.")
        return replace(_from_hub(preset.hub_ids[0], revision), options=preset.options)
    if preset:
        return ModelSource(preset.fields, hub_id=next(iter(preset.hub_ids), None), options=preset.options)
    if name.startswith((".", "/", "~")) or "\\" in name or (name.count("/") > 1 and "://" not in name):
        raise InputError(f"There is no folder or file {name!r}. Give the folder that holds config.json.")
    return _from_hub(name.removeprefix("https://huggingface.co/").strip("/"), revision)


def default_beams(source: ModelSource) -> int:
    """As `generate` finds them: in generation_config.json, or for an older model in its config."""
    from huggingface_hub import hf_hub_download

    if source.location is None:
        return source.fields.get("num_beams") or 1
    name = "generation_config.json"
    try:
        file = hf_hub_download(source.location, name, revision=source.commit) if source.commit else None
        return parse_count(json.loads(Path(file or Path(source.location, name)).read_bytes()).get("num_beams") or 1)
    except Exception as error:
        # The hub's own 404 is raised as it is, and a mirror's as the cause of a FileNotFoundError.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        is_absent = any(getattr(each, "status_code", None) == 404 for each in responses)
        if is_absent or (isinstance(error, FileNotFoundError) and not source.commit):
            return source.fields.get("num_beams") or 1
        raise InputError(f"The {name} of {source.location} cannot be read. Give --eval-beams.") from error


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # Too long, or no path at all.
        return False


def _from_disk(path: Path) -> ModelSource:
    file = path / "config.json" if path.is_dir() else path
    if (path / "adapter_config.json").exists() and not file.exists():
        raise InputError(f"{path} holds an adapter, not a model. Give its base model, with --lora and its rank.")
    if not file.exists():
        raise InputError(f"{path} has no config.json. Give the folder that save_pretrained wrote.")
    return ModelSource(_read_config(file, str(file)), str(file.parent.resolve()))


def _from_hub(hub_id: str, revision: str | None) -> ModelSource:
    from huggingface_hub import errors, hf_hub_download

    try:
        file = Path(hf_hub_download(hub_id, "config.json", revision=revision))
    except errors.RevisionNotFoundError:
        raise InputError(
            f"--revision: {hub_id} has no branch, tag or commit {revision!r}. Its page on the hub lists them."
        ) from None
    except errors.GatedRepoError:
        problem = "is gated: accept its licence on the hub, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is not a folder, a preset or a hub model that you may read"
    except errors.RemoteEntryNotFoundError:
        problem = "has no config.json on the hub"
    except Exception:  # Each release of the hub's client has its own errors for a network that fails.
        problem = "is not a folder or a preset, and the hub could not be reached or refused it"
    else:
        fields = _read_config(file, f"The config.json of {hub_id}")
        return ModelSource(fields, hub_id, commit=file.parent.name, revision=revision)  # It is in snapshots/COMMIT.

    if preset := preset_for_hub_id(hub_id):
        name = f"{hub_id} at {revision}" if revision else hub_id
        return ModelSource(preset.fields, hub_problem=f"{name} {problem}.", hub_id=hub_id, revision=revision)
    nearest = suggest(hub_id.rpartition("/")[2], presets()).replace("Nearest", "Nearest presets")
    raise InputError(f"{hub_id!r} {problem}. {nearest} `memfit models` lists them all.")


def _read_config(file: Path, name: str) -> dict[str, Any]:
    try:
        if not file.is_file() or file.stat().st_size > _MAX_CONFIG_BYTES:
            raise InputError(f"{name} is not a model's config. Give config.json or the folder that holds it.")
        fields = json.loads(file.read_bytes())  # From bytes, json also reads a byte-order mark and UTF-16.
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})."
        ) from None
    except (OSError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{name} cannot be read as a config: {error}") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise InputError(f'{name} is not a transformers config: it has no "model_type", such as "llama".')
    return fields


@dataclass(frozen=True)
class Preset:
    """A built-in architecture, from `presets.toml`. It works offline."""

    name: str
    hub_ids: tuple[str, ...]
    parameters: int
    fields: dict[str, Any]
    options: dict[str, Any]


@functools.cache
def presets() -> dict[str, Preset]:
    rows = tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))
    return {
        name: Preset(
            name=name,
            hub_ids=(row["hub_id"], *row.get("same_shape", ())) if "hub_id" in row else (),
            parameters=row["parameters"],
            fields=row["config"] | dict.fromkeys(row.get("unset", ())),
            options=row.get("options", {}),
        )
        for name, row in rows.items()
    }


def preset_named(name: str) -> Preset | None:
    """`Llama3.2-1B` and `llama_3.2_1b` are both `llama-3.2-1b`."""
    return next((preset for preset in presets().values() if _spelling(preset.name) == _spelling(name)), None)


def preset_for_hub_id(hub_id: str) -> Preset | None:
    return next((preset for preset in presets().values() if hub_id.lower() in map(str.lower, preset.hub_ids)), None)


def _spelling(name: str) -> str:
    return re.sub(r"(?<!\d)[-_ ]|[-_ ](?!\d)", "", name.lower()).replace("_", "-").replace(" ", "-")
