"""A rank that keeps only its own rows while it loads must get the rows that one process would."""

import pytest
import ranked
import torch

from memfit.core.job import Job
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
