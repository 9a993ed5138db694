"""Each saver's results beside the plain model's, and its predicted peak beside the CPU's, on small models."""

import dataclasses
from typing import Any

from measuring import cpu_peak_bytes
from savers_equivalence import TOLERANCE, small_model, train, worst_difference
from small_configs import small_case

from benchmarks.running import Lines, Options, signed, table, target
from memfit.core.catalogue import find_device
from memfit.estimation.estimator import forecast_job

_SAVERS: dict[str, dict[str, Any]] = {
    "windowed attention": {"attention": "windowed"},
    "chunked loss": {"chunk_tokens": 24},
    "tiling": {"tile_tokens": 100},
    "gradient checkpointing, half of the blocks": {"checkpoint_blocks": "50%"},
    "gradient checkpointing, selective": {"checkpoint_mode": "selective"},
    "step in backward": {"step_in_backward": True},
}
_SAVERS["all together"] = {option: value for savers in _SAVERS.values() for option, value in savers.items()}
_MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "bert": {},
    "t5": {},
    "longformer": {"global_tokens": 3},
    "led": {"global_tokens": 3, "set": {"max_encoder_position_embeddings": 128}},
}


def run(options: Options) -> Lines:
    differences, errors = {}, {}
    chosen = ["all together"] if options.quick else list(_SAVERS)
    # All real training comes before the first simulation, which takes over `torch.accelerator`.
    for figures, figure in ((differences, _difference), (errors, _error)):
        for name in chosen:
            figures[name] = max((figure(*case) for case in options.some(_cases(_SAVERS[name]))), key=abs)
    rows = ((name, f"{differences[name]:.1e}", signed(errors[name])) for name in chosen)
    yield from table(f"The worst of {', '.join(_MODELS)}", "saver | difference | error of the prediction", rows)
    yield target("Largest relative difference", max(differences.values()), at_most=TOLERANCE)
    yield target("Worst error", max(map(abs, errors.values())), at_most=0.01)


def _cases(savers: dict[str, Any]) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Only the models with global tokens take windowed attention."""
    without = {name: value for name, value in savers.items() if name != "attention"}
    cases = [(model_type, job, savers if "global_tokens" in job else without) for model_type, job in _MODELS.items()]
    return [case for case in cases if case[-1]]


def _difference(model_type: str, job: dict[str, Any], savers: dict[str, Any]) -> float:
    model, batch = small_model(model_type, **job)
    return worst_difference(train(model, batch), train(model, batch, **savers))[0]


def _error(model_type: str, job: dict[str, Any], savers: dict[str, Any]) -> float:
    case = small_case(model_type, max_grad_norm=0, **job)
    recipe = dataclasses.replace(case.recipe, **savers)
    predicted_bytes = forecast_job(case.source, case.job, recipe, find_device("cpu")).peak_allocated_bytes
    return predicted_bytes / cpu_peak_bytes(case.source, case.job, recipe) - 1
