"""One step of a small model on a mesh of real processes, beside the same step in one process."""

import warnings

import torch
from small_configs import small_config

from memfit.core.errors import MemfitError
from memfit.core.hardware import stand_in, this_cpu
from memfit.core.job import Job, Recipe
from memfit.models.sources import ModelSource
from memfit.parallel.cuts import cuts_of
from memfit.parallel.ranks import ALONE, join
from memfit.parallel.strategy import strategy_of
from memfit.tasks.base.resolve import resolve
from memfit.training.assembly import quiet_libraries
from memfit.training.workload import Workload

CPU, LENGTH = torch.device("cpu"), 45  # Past the small configs' sliding windows, and divided by no number of ranks.
_MAX_PARAMETERS = 10_000_000
_JOB = {"task": "causal-lm", "seq": LENGTH, "optimizer": "sgd", "optimizer_arg": {"lr": 1.0}, "max_grad_norm": 0.5}


def errors_of_steps(cases, rank_info):
    """For each case, a model type with its config's fields and options: the update's error, or what was raised."""
    ranks, results = join(rank_info, "cpu"), {}
    for name, (model_type, fields, options) in cases.items():
        try:
            with quiet_libraries(), warnings.catch_warnings(action="ignore"):
                results[name] = _error_of_step(_source(model_type, fields), options, ranks)
        except MemfitError as refusal:
            results[name] = str(refusal)
        except Exception as error:
            results[name] = RuntimeError(repr(error))
    return results


def weights_after_an_overflow(rank_info):
    """Whether each has changed, in an fp16 step in which only the last rank's slice of one gradient is inf."""
    ranks = join(rank_info, "cpu")
    workload = _loaded(_source("llama", {}), {"tensor_parallel": 2, "precision": "amp-fp16", "max_grad_norm": 0}, ranks)
    step, start = workload.training_step(CPU), [weight.detach().clone() for weight in workload.model.parameters()]
    step.start_unscaled()
    if not ranks.is_first:
        workload.model.lm_head.weight.register_hook(lambda gradient: gradient + torch.inf)
    step([_batch(False)])
    return [not weight.equal(before) for weight, before in zip(workload.model.parameters(), start, strict=True)]


def _source(model_type, fields):
    def without_dropout(config):
        return {
            name: without_dropout(value) if isinstance(value, dict) else 0.0 if _is_dropout(name, value) else value
            for name, value in config.items()
        }

    return ModelSource(without_dropout(small_config(model_type)) | fields)


def _is_dropout(name, value):
    return "drop" in str(name) and isinstance(value, float)


def _loaded(source, options, ranks):
    job = Job("small", **_JOB | {name: value for name, value in options.items() if name in Job.__annotations__})
    layout = {name: value for name, value in options.items() if name in Recipe.__annotations__}
    recipe = Recipe(batch=2, devices=ranks.size, **layout) if ranks.size > 1 else Recipe(batch=2)
    resolved = resolve(source, job, recipe, "cpu")
    if resolved.outline.num_parameters() > _MAX_PARAMETERS:
        raise MemfitError("Its config stays large however it is cut.")
    torch.manual_seed(0)
    workload = Workload.build(resolved, stand_in(this_cpu()))
    with torch.no_grad():
        for weight in workload.model.parameters():  # Zeros, as of a bias or an adapter, would hide mistakes.
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return workload.loaded(CPU, ranks=ranks)


def _batch(is_packed):
    """The second row's only labels are at its start, so some ranks have none."""
    ids = torch.randint(3, 500, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    places = torch.arange(LENGTH)
    is_real = places < torch.tensor([[LENGTH], [9]])
    batch = {"input_ids": ids.where(is_real, 0), "labels": ids.where(is_real, -100)}
    if is_packed:
        return batch | {"position_ids": torch.stack([places % 38, places % 9])}
    return batch | {"attention_mask": is_real.long()}


def _error_of_step(source, options, ranks):
    batch = _batch(options.get("packing"))
    on_mesh, alone = _loaded(source, options, ranks), _loaded(source, options, ALONE)
    start = [weight.detach().clone() for weight in alone.model.parameters()]
    loss, expected_loss = (each.training_step(CPU)([batch]).item() for each in (on_mesh, alone))
    weights, holding = list(on_mesh.model.parameters()), strategy_of(on_mesh.recipe).holding(ranks)
    assert bool(cuts_of(on_mesh.model)) == bool(on_mesh.recipe.tensor_parallel)
    found = list(holding.gather_each(on_mesh.model, weights)) if holding else weights
    errors = [abs(ranks.sum([loss])[0] / ranks.size / expected_loss - 1)]
    if options.get("eval_generate"):
        logits, expected_logits = (_next_logits(each, batch["input_ids"][:1]) for each in (on_mesh, alone))
        errors.append(float((logits - expected_logits).norm() / expected_logits.norm()))
    if ranks.is_first:
        expected = list(alone.model.parameters())
        errors.append(_distance(found, expected) / _distance(start, expected))
    return max(errors)


def _next_logits(workload, ids):
    options = {"max_new_tokens": 3, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    return workload.wrapper.evaluate(lambda: workload.model.eval().generate(ids, **options).logits[-1])


def _distance(weights, others):
    return sum((a - b).double().square().sum().item() for a, b in zip(weights, others, strict=True)) ** 0.5
