"""A pipeline's plan under flags that ask for another layout, and in hands that cannot run it."""

import pytest

import memfit
from memfit.api.request import Request
from memfit.core.plan import Advice, Goal, Plan
from memfit.reports.render import plain_text


@pytest.fixture(scope="module")
def plan():
    config = {"n_layer": 4, "n_embd": 32, "n_head": 4, "vocab_size": 512}
    layout = {"devices": 2, "schedule": "async", "partitioner": "contiguous"}
    return Plan.of(
        Advice(Goal(), (memfit.estimate("gpt2", "t4", seq=32, set=config, batch=2, grad_accum=8, **layout),))
    )


@pytest.mark.parametrize(
    ("flags", "parallel", "keeps_partition"),
    [
        ({"parallel": "fsdp"}, "fsdp", False),
        ({"devices": "1"}, None, False),
        ({"schedule": "interleaved"}, "pipeline", False),
        ({"devices": 4}, "pipeline", False),
        ({"schedule": "gpipe"}, "pipeline", True),
        ({"devices": 2}, "pipeline", True),
        ({"devices": 4, "replicas": 2}, "pipeline", True),
    ],
)
def test_another_layout_keeps_the_global_batch(plan, flags, parallel, keeps_partition):
    request = Request.read(plan, flags)
    recipe = request.recipe
    assert (recipe.parallel, recipe.global_batch, bool(recipe.partition)) == (parallel, 16, keeps_partition)
    assert bool(request.warnings) == (parallel == "pipeline" and not keeps_partition)


def test_trainer_is_neither_offered_nor_given_a_pipeline(plan):
    assert "Trainer" not in plain_text(plan) and "memfit train --plan" in plain_text(plan)
    with pytest.raises(memfit.InputError, match="memfit train"):
        memfit.training_arguments(plan, output_dir="out")
