import peft
import pytest
import torch

from memfit import InputError, Job, Recipe
from memfit.models.lora import add_adapters
from memfit.models.sources import find_model
from memfit.tasks.base.resolve import resolve

SMALL = {"num_hidden_layers": 1}


def resolved(name, recipe=None, backend="cuda", **options):
    return resolve(find_model(name), Job(name, **options), recipe, backend)


def test_every_default_is_filled_in_and_the_request_is_kept():
    filled = resolved("t5-small", lora=4, eval_generate=8, set=SMALL)
    job, recipe = filled.job, filled.recipe
    assert (job.task, job.seq, job.target_seq, job.eval_beams, job.lora_targets) == ("seq2seq", 512, 128, 1, ("q", "v"))
    assert (recipe.attention, recipe.optimizer_impl) == (filled.attention, "fused") and recipe.attention is not None
    assert filled.asked == Job("t5-small", lora=4, eval_generate=8, set=SMALL)


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {"lora": 4, "quantize": "nf4"}), ("vit-base", {"lora": 2}), ("longformer-base", {"dilation": 2})],
)
def test_resolving_again_changes_nothing(name, options):
    once = resolved(name, set=SMALL, **options)
    twice = resolve(once.source, once.job, once.recipe)
    assert (twice.job, twice.recipe) == (once.job, once.recipe)


def test_the_default_length_is_one_that_the_model_has_positions_for(model_folder):
    assert resolved(model_folder(max_position_embeddings=64)).lengths == {"seq": 64}


@pytest.mark.parametrize(("backend", "impl"), [("cuda", "foreach"), ("cpu", "single")])
def test_the_optimizer_is_the_one_that_pytorch_picks_for_the_device(model_folder, backend, impl):
    assert resolved(model_folder(), backend=backend, optimizer="sgd").recipe.optimizer_impl == impl


def test_a_config_may_ask_for_gradient_checkpointing(model_folder):
    assert resolved(model_folder(gradient_checkpointing=True)).recipe.checkpointing


def test_limits_hold_for_default_lengths_too(model_folder):
    with pytest.raises(InputError, match="past memfit's limit"):
        resolved(model_folder(), Recipe(batch=2**16))


def test_models_share_no_config_and_resolving_draws_no_random_numbers(model_folder):
    state = torch.get_rng_state()
    filled = resolved(model_folder())
    assert torch.equal(torch.get_rng_state(), state)
    filled.build_model().config.vocab_size = 1
    assert filled.build_model().config.vocab_size == filled.outline.config.vocab_size == 512


def test_a_default_of_pefts_that_is_a_pattern_becomes_the_names_that_it_matches(model_folder, monkeypatch):
    defaults = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    monkeypatch.setitem(defaults, "llama", r".*\.1\..*\.(q_proj|v_proj)")
    filled = resolved(model_folder(), lora=2)
    assert filled.job.lora_targets == ("model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.v_proj")
    assert add_adapters(filled.build_model(), filled.lora).get_nb_trainable_parameters()[0] == 2 * (128 + 96)


def test_a_default_target_that_the_model_lacks_is_no_mistake_of_the_users(model_folder, monkeypatch):
    monkeypatch.setitem(peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING, "llama", ["q_proj", "q"])
    once = resolved(model_folder(), lora=2)
    assert resolve(once.source, once.job).job == once.job
    with pytest.raises(InputError, match="no module 'q'"):
        resolved(model_folder(), lora=2, lora_targets="q,v_proj")
