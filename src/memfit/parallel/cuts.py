"""Which weights of a model are slices of larger ones. Scripts load this before transformers may be imported."""

from typing import NamedTuple

import torch

from memfit.core.units import ceil_div

_CUTS = "_memfit_cuts"


def span_of(part: int, parts: int, count: int) -> slice:
    """As `torch.chunk` splits them."""
    each = ceil_div(count, parts)
    return slice(min(part * each, count), min((part + 1) * each, count))


class Cut(NamedTuple):
    """How tensor parallelism has sliced a weight."""

    dim: int
    whole_shape: torch.Size


def note_cut(module: torch.nn.Module, name: str, cut: Cut) -> None:
    """On the module, since FSDP replaces the weight."""
    vars(module).setdefault(_CUTS, {})[name] = cut


def cuts_of(model: torch.nn.Module) -> dict[torch.Tensor, Cut]:
    return {
        getattr(module, name): cut for module in model.modules() for name, cut in vars(module).get(_CUTS, {}).items()
    }
