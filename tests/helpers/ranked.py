"""Run many jobs on one set of real processes, since starting them takes longer than the jobs."""

import atexit
import functools
import gc
import json
import os
import signal
import tempfile
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import corpora
import psutil
import torch
import transformers
from safetensors.torch import load_file

import memfit
from memfit.api.measure import plan_trial
from memfit.api.request import Request
from memfit.core.hardware import this_cpu
from memfit.core.job import Job, Recipe
from memfit.core.partition import Crossing, Partition, Stage
from memfit.measurement.steps import measure_rank
from memfit.models.sources import find_model
from memfit.parallel.ranks import join
from memfit.parallel.shards import Rows, keeping_only
from memfit.parallel.strategy import strategy_of
from memfit.pipeline.stages import Pipelined
from memfit.pipeline.step import AsyncStep
from memfit.process.ranks import RankInfo, rank_environment, run_on_ranks
from memfit.process.worker import Worker
from memfit.tasks.base.resolve import resolve
from memfit.training.assembly import load_model
from memfit.training.step import TrainingStep

NO_DROPOUT = {
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "t5": {"dropout_rate": 0},
    **{name: {"dropout": 0} for name in ("bart", "led")},
    **{
        name: {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        for name in ("bert", "roberta", "longformer")
    },
}


_HELPERS = {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))}


def on_new_ranks(count, function, *arguments):
    """Each rank's result of `function(*arguments, rank_info)`, in processes that start as `train` starts them."""
    results = run_on_ranks(count, _HELPERS, functools.partial(function, *arguments))
    return [results[rank] for rank in range(count)]


def on_ranks(count, function, *arguments):
    """The same, but one pair of processes serves every test that needs two."""
    if count != 2:
        return on_new_ranks(count, function, *arguments)
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(worker.call, function, *arguments, rank_info) for worker, rank_info in _pair()]
        finished, _ = wait(calls, return_when=FIRST_EXCEPTION)
        for error in filter(None, (call.exception() for call in finished)):
            for worker, _ in _pair():  # Or the other would wait for ever.
                worker.send_signal(signal.SIGKILL)
            _pair.cache_clear()
            raise error
    return [call.result() for call in calls]


@functools.cache
def _pair():
    folder = tempfile.TemporaryDirectory(prefix="memfit-")
    workers = [Worker(rank_environment(2) | _HELPERS) for _ in range(2)]
    for close in (folder.cleanup, *(worker.close for worker in workers)):
        atexit.register(close)
    return [(each, RankInfo(rank, 2, rank, 2, f"{folder.name}/meeting")) for rank, each in enumerate(workers)]


def train(options):
    """Only a pipeline needs its forecast, and one simulator serves them all."""
    skipped = ["_warm_up_simulator", "close_simulator" if options.get("parallel") == "pipeline" else "_check_fit"]
    with mock.patch.multiple("memfit.api.train", **dict.fromkeys(skipped, lambda *_: None)):
        return memfit.train(device="cpu", quiet=True, **options)


def train_each(jobs, rank_info):
    """As under torchrun. A refusal is a result."""
    join(rank_info, "cpu")
    os.environ.update(RANK=str(rank_info.rank), WORLD_SIZE=str(rank_info.size), MASTER_ADDR="unused")
    results = {}
    for name, options in jobs.items():
        try:
            results[name] = train(options)
        except memfit.InputError as refusal:
            results[name] = refusal
    return results


def model_folder(parent, model_type, auto_class, **fields):
    """A tiny pretrained model with its tokenizer. The vocabulary divides among no number of ranks."""
    sizes = corpora.MODELS[{"roberta": "bert", "led": "bart"}.get(model_type, model_type)]
    fields = sizes | NO_DROPOUT.get(model_type, {}) | {"vocab_size": 131} | fields
    torch.manual_seed(0)
    folder = parent / f"{model_type}-{auto_class}-{len(fields)}"
    config = transformers.AutoConfig.for_model(model_type, **fields)
    getattr(transformers, f"AutoModelFor{auto_class}").from_config(config).save_pretrained(folder)
    if model_type != "vit":
        corpora.word_tokenizer(model_type).save_pretrained(folder)
    return str(folder)


def rows_file(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def weights(folder):
    files = sorted(Path(folder).glob("*model*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def update_error(start, expected, found):
    """How far two runs' weights are apart, as a share of how far the first has moved. New weights start as zeros."""
    start, expected, found = weights(start), weights(expected), weights(found)
    assert expected.keys() == found.keys()
    apart = sum((expected[name] - found[name]).double().square().sum() for name in expected)
    moved = sum((tensor - start.get(name, 0)).double().square().sum() for name, tensor in expected.items())
    return float((apart / moved).sqrt())


def measure_each(trials, rank_info):
    return [measure_rank(source, trial, None, rank_info) for source, trial in trials]


def measured_on_ranks(count, model, cases):
    """For each case of `measure`'s options, every rank's measurement."""
    requests = [Request.read(model, options | {"devices": count}) for options in cases]
    trials = [(each.source, plan_trial(each, this_cpu())) for each in requests]
    return list(zip(*on_new_ranks(count, measure_each, trials), strict=True))


def load_and_offload(folder, rank_info):
    """What needs a group and no training: how much RAM a load takes, and offload."""
    ranks = join(rank_info, "cpu")
    return {"load": _load_share(ranks, folder), "offload": _offloaded_updates(ranks, folder)}


def _load_share(ranks, folder):
    """The most RAM that loading added, as a share of the model's size. Its file is in bf16, so none of it is mapped."""

    def own_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    source, seen = find_model(folder), []
    resolved = resolve(source, Job(folder))
    with keeping_only(Rows(ranks, ranks.size)):  # For its imports.
        load_model(resolve(source, Job(folder, set={"num_hidden_layers": 1})))
    gc.collect()
    before, is_done = own_bytes(), threading.Event()

    def watch():
        while not is_done.wait(0.001):
            seen.append(own_bytes())

    threading.Thread(target=watch, daemon=True).start()
    with keeping_only(Rows(ranks, ranks.size)):
        model = load_model(resolved).model
    is_done.set()
    return (max([*seen, own_bytes()]) - before) / sum(weight.nbytes for weight in model.parameters())


def _offloaded_updates(ranks, folder):
    """The CPU's own runs drop --offload, so FSDP's policy is given here directly."""
    heads = []
    for offload in ((), ("optimizer",)):
        torch.manual_seed(0)
        recipe = Recipe(batch=1, devices=2, parallel="fsdp", offload=offload, optimizer_impl="fused")
        resolved = resolve(find_model(folder), Job(folder, seq=8, set={"num_hidden_layers": 1}), recipe)
        model, job, cpu = resolved.build_model(), resolved.job, torch.device("cpu")
        step = TrainingStep(model, job, recipe, cpu, wrapper=strategy_of(recipe).wrap(model, job, cpu, ranks, None))
        step([resolved.task.worst_batch(job, model.config, 1)])
        heads.append(model.lm_head.weight.to_local().sum().item())
    return heads


def asynchronous_weights(cases, ids, micro_batches, rank_info):
    """Of a Llama of two layers, cut between them."""
    ranks, cpu, results = join(rank_info, "cpu"), torch.device("cpu"), []
    first = Stage(0, ("model.embed_tokens", "model.layers.0"), 1, (Crossing("model.layers.0", 0, (), "float32", True),))
    partition = Partition((first, Stage(1, ("model.layers.1", "model.norm", "lm_head"))))
    batches = [{"input_ids": each, "labels": each} for each in torch.tensor(ids)]
    for job, staleness in cases:
        layout = {"devices": 2, "schedule": "async", "staleness": staleness, "partition": partition}
        recipe = Recipe(2, micro_batches, optimizer_impl="single", **layout)
        resolved = resolve(find_model(job.model), job, recipe)
        model = load_model(resolved).model
        wrapper = Pipelined(model, recipe, cpu, ranks, lambda _: None)
        step = AsyncStep(model, resolved.job, recipe, cpu, None, wrapper)
        for start in range(0, len(batches), micro_batches):
            step(batches[start : start + micro_batches])
        step.drain()
        results.append({name: weight.tolist() for name, weight in model.named_parameters() if wrapper.holds(weight)})
    return results
