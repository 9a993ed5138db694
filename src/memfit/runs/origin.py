"""Where a run's config, weights and tokenizer come from."""

from dataclasses import dataclass
from pathlib import Path

from memfit.core.errors import InputError
from memfit.models.sources import ModelSource, find_model

_WEIGHT_FILES = "*.safetensors", "pytorch_model*.bin"


@dataclass(frozen=True)
class Origin:
    source: ModelSource
    tokenizer_location: str | None
    has_weights: bool


def find_origin(name: str, source: ModelSource, wants_weights: bool) -> Origin:
    """A preset describes a hub model. With its weights comes its real config."""
    location = source.location or source.hub_id
    if not wants_weights or location is None:
        return Origin(source, location, has_weights=False)
    if source.location is None:
        is_planned = source.leaves_checkpointing
        source = source if source.warning else find_model(location, source.revision)
        source = source.without_checkpointing() if is_planned else source
        if source.warning:
            problem = source.warning.partition(" The preset")[0]
            raise InputError(f"{problem} Its weights are needed, except by `memfit train --from-scratch`.")
    elif Path(location).is_dir() and not any(any(Path(location).glob(pattern)) for pattern in _WEIGHT_FILES):
        raise InputError(
            f"{name} has a config and no weights. Add --from-scratch to `memfit train` to start from random ones."
        )
    return Origin(source, location, has_weights=True)
