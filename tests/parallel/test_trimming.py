"""A rank that keeps only its own rows while it loads must get the rows that one process would."""

import mmap
import sys

import pytest
import ranked
import torch

from memfit.core.job import Job, Recipe
from memfit.models.sources import find_model
from memfit.parallel.ranks import Ranks
from memfit.parallel.shards import Rows, keeping_only
from memfit.tasks.base.resolve import resolve
from memfit.training.assembly import load_model


@pytest.mark.parametrize(
    ("model_type", "fields"), [("llama", {"hidden_size": 128}), ("gpt2", {"n_embd": 128, "n_positions": 512})]
)
def test_an_untied_head_grows_from_all_of_its_rows(tmp_path, model_type, fields):
    folder = ranked.model_folder(tmp_path, model_type, "CausalLM", tie_word_embeddings=False, **fields)
    job = Job(folder, precision="bf16", set={"vocab_size": 160})  # Converted weights are not mapped from the file.
    resolved = resolve(find_model(folder), job)
    whole = load_model(resolved).model.state_dict()
    for rows in (Rows(Ranks(rank, 2), 2) for rank in range(2)):
        with keeping_only(rows):
            model = load_model(resolved).model
        for name, weight in model.named_parameters():
            assert torch.equal(weight[own := rows.kept(name, len(weight))], whole[name][own]), name


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes pages back")
def test_a_tensor_parallel_rank_keeps_its_own_rows_and_columns(tmp_path):
    width = 4 * mmap.PAGESIZE
    folder = ranked.model_folder(tmp_path, "llama", "CausalLM", intermediate_size=width, num_hidden_layers=1)
    recipe = Recipe(devices=2, tensor_parallel=2)
    resolved = resolve(find_model(folder), Job(folder, precision="bf16"), recipe)
    whole = load_model(resolved).model.model.layers[0].mlp
    with keeping_only(Rows(Ranks(1, 2), 1, recipe), resolved.outline):
        mlp = load_model(resolved).model.model.layers[0].mlp
    for kept, weight in (
        (mlp.up_proj.weight, whole.up_proj.weight),
        (mlp.down_proj.weight.T, whole.down_proj.weight.T),
    ):
        assert kept[width // 2 :].equal(weight[width // 2 :])
        assert kept.count_nonzero() < 0.7 * weight.count_nonzero()
