"""Asynchronous pipelines on two real processes, each against one process that follows its rule."""

import copy

import pytest
import ranked
import torch
import transformers

from memfit.core.job import Job
from memfit.training.optimizers import make_optimizer

MICRO_BATCHES, STEPS = 3, 4
CASES = [("stale", "sgd"), ("stash", "adamw"), ("predict", "adam"), ("predict", "adafactor"), ("predict", "sgd")]


def job_for(folder, optimizer):
    arguments = {"lr": 0.5, "momentum": 0.9} if optimizer == "sgd" else {"lr": 0.01}
    return Job(folder, seq=8, optimizer=optimizer, optimizer_arg=arguments, max_grad_norm=0.5)


def batches():
    ids = torch.randint(100, (STEPS * MICRO_BATCHES, 2, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": each, "labels": each} for each in ids]


def by_the_rule(job, staleness):
    """At tick n the first stage starts micro-batch n and takes back n - 2, and the second does all of n - 1."""
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model).train()
    optimizer = make_optimizer(list(model.parameters()), job, "single")
    data, before, sent, sent_back = batches(), copy.deepcopy(model), {}, {}

    def first_stage(weights, batch):
        return weights(batch["input_ids"], output_hidden_states=True, use_cache=False).hidden_states[1]

    def extrapolated():
        ahead = copy.deepcopy(model)
        for weight, old in zip(ahead.parameters(), before.parameters(), strict=True):
            weight.data += weight.data - old.data
        return ahead

    for start in range(0, len(data) + 1, MICRO_BATCHES):
        end = start + (MICRO_BATCHES if start < len(data) else 2)
        for tick in range(start, end):
            if tick < len(data):
                weights = extrapolated() if staleness == "predict" and tick + 2 >= end else model
                sent[tick] = first_stage(weights, data[tick]).detach().requires_grad_()
            if (number := tick - 1) in sent:
                with model.model.layers[0].register_forward_hook(lambda *_, hidden=sent[number]: hidden):
                    (model(**data[number], use_cache=False).loss / MICRO_BATCHES).backward()
                sent_back[number] = sent[number].grad
            if (number := tick - 2) in sent_back:
                weights = before if staleness == "stash" and number < start else model
                found = torch.autograd.grad(
                    first_stage(weights, data[number]), list(weights.parameters()), sent_back[number], allow_unused=True
                )
                for weight, gradient in zip(model.parameters(), found, strict=True):
                    if gradient is not None:
                        weight.grad = gradient if weight.grad is None else weight.grad + gradient
        before = copy.deepcopy(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach() for name, weight in model.named_parameters()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return ranked.model_folder(tmp_path_factory.mktemp("model"), "llama", "CausalLM", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def results(folder):
    cases = [(job_for(folder, optimizer), staleness) for staleness, optimizer in CASES]
    by_rank = ranked.on_ranks(
        2, ranked.asynchronous_weights, cases, [batch["input_ids"].tolist() for batch in batches()], MICRO_BATCHES
    )
    return {case: first | second for case, first, second in zip(CASES, *by_rank, strict=True)}


def error(folder, expected, found):
    start = ranked.weights(folder)
    apart = sum((expected[name] - torch.tensor(found[name])).square().sum() for name in expected)
    return float((apart / sum((expected[name] - start[name]).square().sum() for name in expected)).sqrt())


@pytest.mark.parametrize(("staleness", "optimizer"), CASES)
@pytest.mark.slow
def test_each_method_equals_its_rule_and_not_another(folder, results, staleness, optimizer):
    job, found = job_for(folder, optimizer), results[staleness, optimizer]
    assert error(folder, by_the_rule(job, staleness), found) < 1e-4
    assert error(folder, by_the_rule(job, "stash" if staleness == "stale" else "stale"), found) > 1e-3
