"""One step of a small mixture of experts on real processes, each with its own batch, beside the plain model's."""

import warnings

import torch
from meshes import CPU, LENGTH, _loaded, _source

from memfit.core.errors import MemfitError
from memfit.parallel.cuts import cuts_of
from memfit.parallel.ranks import ALONE, join
from memfit.training.assembly import quiet_libraries


def errors_of_steps(cases, rank_info):
    """For each case, a model type with its config's fields and options: this rank's error, or the refusal."""
    ranks, results = join(rank_info, "cpu"), {}
    for name, (model_type, fields, options) in cases.items():
        try:
            with quiet_libraries(), warnings.catch_warnings(action="ignore"):
                results[name] = _error_of_step(_source(model_type, fields), options, ranks)
        except MemfitError as refusal:
            results[name] = str(refusal)
    return results


def _error_of_step(source, options, ranks):
    """The worse of the experts' and the other weights', as a share of how far the plain model's have moved."""
    on_mesh, alone = _loaded(source, options, ranks), _loaded(source, options, ALONE)
    recipe, start = on_mesh.recipe, {name: each.detach().clone() for name, each in alone.model.named_parameters()}
    if options.get("starves_last_rank"):
        for module in (*on_mesh.model.modules(), *alone.model.modules()):
            if hasattr(module, "has_gate"):
                module.register_forward_pre_hook(lambda _, given: (given[0], given[1] % 2, given[2]))
    ids = torch.randint(3, 500, (recipe.copies, 2, 2, LENGTH), generator=torch.Generator().manual_seed(0))
    batches = [[{"input_ids": each, "labels": each} for each in own] for own in ids]
    on_mesh.training_step(CPU)(batches[ranks.rank // on_mesh.wrapper.ranks_per_copy])
    alone.training_step(CPU)([batch for own in batches for batch in own])

    cuts, sums = cuts_of(on_mesh.model), torch.zeros(2, 2, dtype=torch.float64)
    for name, weight in on_mesh.model.named_parameters():
        found = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        expected, before = alone.model.get_parameter(name), start[name]
        if weight in cuts:
            place, rest = divmod(ranks.rank, recipe.mesh.tensor)
            part, parts = (place, recipe.mesh.expert) if ".experts." in name else (rest, recipe.mesh.tensor)
            expected, before = (each.chunk(parts, cuts[weight].dim)[part % parts] for each in (expected, before))
        sums[int(".experts." in name)] += torch.tensor([(each - expected).square().sum() for each in (found, before)])
    return float((sums[:, 0] / sums[:, 1].clamp(min=1e-12)).sqrt().max())
