"""A few probes of a shortened model must say what a full simulation would."""

import json

import pytest
from small_configs import small_config

from memfit import Job
from memfit.core.catalogue import find_device
from memfit.models.sources import find_model
from memfit.planning.knobs import Problem
from memfit.planning.search import Search

SIX = {"num_hidden_layers": 6}
MODELS = {
    "llama": (SIX, {}),
    "gemma3_text": (SIX | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}, {}),
    "t5": ({"num_layers": 5, "num_decoder_layers": 5}, {"target_seq": 64}),
    "led": ({"encoder_layers": 5, "decoder_layers": 4, "attention_window": 32}, {"global_tokens": 1}),
    "bert": (SIX, {"lora": 8, "task": "sequence-classification"}),
    "albert": (SIX, {}),
}


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.slow
def test_combined_outlines_match_the_full_simulation(family, tmp_path):
    fields, options = MODELS[family]
    (tmp_path / "config.json").write_text(json.dumps(small_config(family) | fields))
    job = Job(str(tmp_path), seq=256, optimizer="adam", **options)
    search = Search(Problem(find_model(job.model), job, find_device("a100-40gb")), [(4, 4)])
    plain = search.candidates.at(4, 4)[0]
    search.candidates.budget_bytes = int(0.6 * plain.peak_bytes)
    found = search.candidates.at(4, 4)
    partial = [each for each in found if each.recipe.checkpoint_blocks]
    assert partial or family == "albert"  # It shares one block, which transformers does not checkpoint.
    for candidate in [plain, *partial[-1:], found[-1]]:
        forecast = search.confirm(candidate)
        assert candidate.peak_bytes == pytest.approx(forecast.peak_allocated_bytes, rel=0.04), candidate.recipe
        assert candidate.seconds == pytest.approx(forecast.step_seconds, rel=0.05), candidate.recipe
