"""Tiling and gradient checkpointing beside the plain model, on every architecture. CASE: a model type."""

from savers_equivalence import TOLERANCE, small_model, train, worst_difference

import memfit
from benchmarks.running import Lines, Options, isolated, table, target
from memfit.tasks.base.task import model_types

_SAVERS = {"tile_tokens": 100}, {"checkpoint_blocks": "50%", "checkpoint_mode": "selective"}


def run(options: Options) -> Lines:
    outcomes = []

    def row(model_type: str) -> tuple[str, ...]:
        found = isolated(_compare, model_type)
        if isinstance(found, str):
            return model_type, f"does not train: {found}", ""
        outcomes.extend(found)
        return model_type, *found

    chosen = options.cases or (["llama"] if options.quick else model_types())
    yield from table("Architectures", "model type | tiling | gradient checkpointing", map(row, chosen))
    yield target("Differ or fail", sum(each.startswith(("DIFFERS", "FAILS")) for each in outcomes), at_most=0)


def _compare(model_type: str) -> list[str]:
    model, batch = small_model(model_type)
    # One step: in Gemma 4, a change in the weights' last bit moves the second step's gradients by 1%.
    plain, outcomes = train(model, batch, steps=1), []
    for savers in _SAVERS:
        try:
            difference, where = worst_difference(plain, train(model, batch, steps=1, **savers))
            outcomes.append("agrees" if difference <= TOLERANCE else f"DIFFERS by {difference:.1e} in {where}")
        except memfit.InputError as refusal:
            outcomes.append(f"refuses: {refusal}")
        except Exception as error:
            outcomes.append(f"FAILS: {error!r:.300}")
    return outcomes
