"""Cutting a model into stages, ordering their work, and predicting the result."""

import collections
import itertools
import json
import random

import pytest
import ranked

import memfit
from memfit.core.partition import Delivery, Stage, most_in_flight, timetable, with_deliveries
from memfit.pipeline.partitioners import Cutter, Graph, Placement, Unit

PIPE = {"parallel": "pipeline", "devices": 2, "batch": 2, "seq": 64}


def cutter(seconds, cards, budget_bytes=10**9, state_bytes=None):
    sizes = state_bytes or [1] * len(seconds)
    units = (Unit(str(n), None, each, 2 * each, 0, 0, sizes[n], 0, 0, 0) for n, each in enumerate(seconds))
    return Cutter(Graph(tuple(units), ()), [budget_bytes] * cards, "1f1b", 32, may_open=True)


@pytest.mark.parametrize("seed", range(5))
def test_the_contiguous_split_is_the_best_that_fits(seed):
    draw = random.Random(seed)
    cut = cutter([draw.random() for _ in range(9)], 3, 20, [draw.randint(1, 8) for _ in range(9)])
    every = [Placement((0, *bounds, 9), (0, 1, 2)) for bounds in itertools.combinations(range(1, 9), 2)]
    found = cut.contiguous()
    assert cut.fullness(found) <= 1
    assert max(cut.loads(found)) == min(max(cut.loads(each)) for each in every if cut.fullness(each) <= 1)
    assert cut.fullness(cut.contiguous(by_memory=True)) == min(map(cut.fullness, every))


def test_mixed_placement_balances_what_no_contiguous_split_can():
    cut = cutter([1, 4, 1, 2], 2)
    assert max(cut.loads(cut.contiguous())) == 15
    assert min(max(cut.loads(each)) for each in cut.mixed()) == 12


@pytest.mark.parametrize("schedule", ["sequential", "gpipe", "1f1b"])
@pytest.mark.parametrize("ranks", [(0, 1, 2), (0, 1, 2, 1, 0), (1, 0, 1, 0)])
def test_a_timetable_respects_the_dataflow_and_its_limit(schedule, ranks):
    turns = timetable([Stage(rank, ()) for rank in ranks], schedule, 7)
    at = {turn[:3]: turn for turn in turns}
    for number in range(7):
        path = [at["forward", stage, number] for stage in range(len(ranks))]
        path += [at["backward", stage, number] for stage in reversed(range(len(ranks)))]
        assert all(one.end_seconds <= other.start_seconds for one, other in itertools.pairwise(path))
    held = itertools.accumulate(1 if turn.phase == "forward" else -1 for turn in turns if turn.stage == 0)
    assert max(held) <= most_in_flight(schedule, len(ranks) - 1, max(ranks) + 1, 7)


@pytest.mark.parametrize("schedule", ["sequential", "gpipe", "1f1b"])
@pytest.mark.parametrize("seed", range(10))
def test_each_message_is_delivered_after_the_turn_that_makes_it_and_before_the_one_that_needs_it(schedule, seed):
    draw = random.Random(seed)
    seconds = [{"forward_seconds": draw.randrange(3), "backward_seconds": draw.randrange(5)} for _ in range(6)]
    stages = [Stage(number % 3, (), **each) for number, each in enumerate(seconds)]
    made, delivered = collections.Counter(), collections.Counter()
    for event in with_deliveries(timetable(stages, schedule, 5), len(stages)):
        if isinstance(event, Delivery):
            delivered[event] += 1
            assert delivered[event] <= made[event]
            continue
        needed = Delivery.to(event.stage, event.phase)
        assert delivered[needed] > event.micro_batch or needed.sender in (-1, len(stages))
        made[Delivery(event.phase, event.stage)] += 1
    assert delivered.total() == 2 * 5 * (len(stages) - 1)


def test_even_stages_leave_the_textbook_bubble():
    stages = [Stage(rank, ()) for rank in range(4)]
    ends = {schedule: timetable(stages, schedule, 8)[-1].end_seconds for schedule in ("sequential", "gpipe", "1f1b")}
    assert ends == {"sequential": 8 * 4 * 3, "gpipe": (8 + 3) * 3, "1f1b": (8 + 3) * 3}


@pytest.mark.slow
def test_every_real_rank_is_within_five_percent(model_folder):
    cases = [
        {"grad_accum": 5},
        {"grad_accum": 5, "schedule": "gpipe", "precision": "amp-bf16", "eval_batch": 4},
        {"grad_accum": 6, "schedule": "interleaved", "checkpointing": True, "lora": 4},
        {"grad_accum": 4, "schedule": "async", "staleness": "predict"},
    ]
    folder = model_folder(num_hidden_layers=4, tie_word_embeddings=True)
    for case, ranks in zip(cases, ranked.measured_on_ranks(2, folder, [PIPE | case for case in cases]), strict=True):
        predicted = [load.peak_allocated_bytes for load in ranks[0].predicted.ranks]
        assert predicted == pytest.approx([rank.peak_allocated_bytes for rank in ranks], rel=0.05), case


@pytest.mark.slow
def test_a_smaller_card_gets_less(model_folder):
    folder = model_folder(hidden_size=1024, intermediate_size=8192, num_hidden_layers=6)
    forecast = memfit.estimate(folder, "t4", memories="2GiB,8GiB", grad_accum=4, **PIPE)
    small, large = forecast.ranks
    assert forecast.verdict == "fits" and small.peak_device_bytes < 2**31 < large.peak_device_bytes


def test_a_block_that_no_card_holds_is_named(model_folder):
    folder = model_folder(hidden_size=4096, intermediate_size=65536)
    forecast = memfit.estimate(folder, "t4", memory="4GiB", **PIPE)
    assert not forecast.fits and any(text.startswith("model.layers.") for text in forecast.warnings)


def test_a_router_loss_is_refused_by_name(model_folder):
    folder = model_folder(model_type="mixtral", num_local_experts=4, output_router_logits=True)
    with pytest.raises(memfit.InputError, match=r"model\.layers\.\d computes, and does not return"):
        memfit.estimate(folder, "t4", **PIPE)


@pytest.mark.slow
def test_a_plan_holds_its_partition_through_a_change_of_batch_and_an_edit(run, model_folder, tmp_path):
    file = tmp_path / "plan.json"
    words = "--device t4 --devices 2 --parallel pipeline --global-batch 8 --seq 64 --partitioner contiguous -o"
    status, out, _ = run("plan", model_folder(num_hidden_layers=4), *words.split(), file)
    assert status == 0 and "idle for" in out
    fields = json.loads(file.read_text())
    first, second = fields["partition"]["stages"]
    assert first["depth"] == 1 and first["sends"][0]["needs_gradient"] and first["sends"][0]["shape"][1:] == [64, 64]
    parts = [f"model.layers.{number}" for number in range(4)]
    first["parts"], second["parts"] = ["model.embed_tokens", parts[0]], [*parts[1:], "model.norm", "lm_head"]
    file.write_text(json.dumps(fields))
    recipe = memfit.estimate(plan=file, batch=4).recipe
    assert recipe.grad_accum == 2 and recipe.partition.stages[0].parts == ("model.embed_tokens", parts[0])
    del second["parts"][0]
    file.write_text(json.dumps(fields))
    with pytest.raises(memfit.InputError, match=r"partition: stages\[1\].parts\[0\] is"):
        memfit.estimate(plan=file)


@pytest.mark.slow
def test_over_a_slow_link_the_plan_is_a_pipeline(model_folder):
    folder = model_folder(hidden_size=1024, intermediate_size=4096, num_hidden_layers=4)
    options = {"offload": (), "tiling": False, "checkpointing": False, "quiet": True}
    plan = memfit.plan(folder, "t4", devices=2, global_batch=4, seq=64, link="100MB/s", **options)
    assert plan.recipe.parallel == "pipeline" and plan.global_batch == 4
