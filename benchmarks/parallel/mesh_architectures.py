"""A step under tensor and context parallelism beside one process's, on every causal model. CASE: a model type."""

import meshes
import ranked

from benchmarks.running import Lines, Options, table, target
from memfit.tasks.causal_lm import TASK

_AXES, _TOLERANCE = ("tensor_parallel", "context_parallel"), 1e-4
_RANDOM = {"phimoe"}  # Its router draws numbers while it trains, so no two runs agree.


def run(options: Options) -> Lines:
    differing = []

    def row(model_type: str) -> list[str]:
        found = ranked.on_ranks(2, meshes.errors_of_steps, {axis: (model_type, {}, {axis: 2}) for axis in _AXES})[0]
        differing.extend(error for error in found.values() if isinstance(error, float) and not error <= _TOLERANCE)
        return [
            model_type,
            *(f"{each:.1e}" if isinstance(each, float) else f"{each!s:.200}" for each in found.values()),
        ]

    chosen = options.cases or (["llama"] if options.quick else sorted(set(TASK.model_classes) - _RANDOM))
    yield from table("Error of one update", "model type | tensor | context", map(row, chosen))
    yield target("Differ", len(differing), at_most=0)
