"""Two and four real processes against one, with the same seed and global batch."""

import random
import shutil

import pytest
import ranked
import transformers
from corpora import WORDS, sentence
from PIL import Image

import memfit

GLOBAL_BATCH = 8
pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
DDP, FSDP = {"parallel": "ddp"}, {"parallel": "fsdp"}
SAVERS = {"checkpointing": True, "chunk_tokens": 8, "tile_tokens": 8}
TP, CP = {"tensor_parallel": 2}, {"context_parallel": 2}
PIPE = {"parallel": "pipeline"}
CONTIGUOUS = PIPE | {"partitioner": "contiguous"}
_STACKS = {"encoder_layers": 2, "decoder_layers": 2}
# For pipelines: the model's type, class and config.
DEEP = {
    "gpt2": ("gpt2", "CausalLM", {"n_layer": 4}),
    "untied gpt2": ("gpt2", "CausalLM", {"n_layer": 3, "tie_word_embeddings": False}),
    "bert": ("bert", "QuestionAnswering", {"num_hidden_layers": 3}),
    "roberta": ("roberta", "MaskedLM", {"num_hidden_layers": 3}),
    "t5": ("t5", "Seq2SeqLM", {"num_layers": 3, "num_decoder_layers": 3}),
    "bart": ("bart", "Seq2SeqLM", _STACKS),
    "led": ("led", "Seq2SeqLM", _STACKS | {"attention_window": 8}),
    "vit": ("vit", "ImageClassification", {"num_hidden_layers": 3}),
}
# The job, the ranks, and the layout.
CASES = {
    "ddp": ("tied", 2, DDP),
    "fsdp": ("tied", 2, FSDP),
    "ddp, unclipped": ("unclipped", 2, {"bucket_view": True}),
    "fsdp, unclipped": ("unclipped", 2, {"sync_each_batch": True, "keep_gathered": True}),
    "ddp, savers": ("tied", 2, DDP | SAVERS),
    "fsdp, savers": ("tied", 2, FSDP | SAVERS),
    "ddp, adamw": ("adamw", 2, DDP),
    "fsdp, selective": ("adamw", 2, FSDP | {"checkpoint_mode": "selective"}),
    "ddp, lora": ("lora", 2, DDP | SAVERS),
    "fsdp, lora": ("lora", 2, FSDP | SAVERS),
    "fsdp, lora on a new head": ("lora on a new head", 2, FSDP),
    "fsdp, from scratch": ("from scratch", 2, FSDP),
    "fsdp, masked": ("masked", 2, FSDP | {"lean_dropout": True}),
    "ddp, seq2seq": ("seq2seq", 2, DDP),
    "fsdp, seq2seq": ("seq2seq", 2, FSDP | {"checkpointing": True}),
    "ddp, questions": ("questions", 2, DDP),
    "fsdp, questions": ("questions", 2, FSDP | {"attention": "windowed"}),
    "ddp on 4": ("tied", 4, DDP),
    "fsdp on 4": ("tied", 4, FSDP),
    "ddp on 4, unclipped": ("unclipped", 4, DDP),
    "fsdp on 4, unclipped": ("unclipped", 4, FSDP),
    "fsdp on 4, classes": ("classes", 4, FSDP),
    "hybrid": ("adamw", 4, {"shard_group": 2, "sync_each_batch": True, "batch": 1}),
    "tp": ("wide", 2, TP),
    "tp, lora on a new head": ("wide lora on a new head", 2, TP | {"checkpointing": True}),
    "tp, dropout": ("wide dropout", 2, TP),
    "cp, packed": ("wide packed", 2, CP | SAVERS),
    "tp x cp": ("wide", 4, TP | CP),
    "ddp x tp": ("wide lora", 4, TP | SAVERS),
    "ddp x cp": ("wide lora", 4, CP),
    "fsdp x tp": ("wide", 4, FSDP | TP),
    "fsdp x tp, lora": ("wide lora", 4, FSDP | TP | {"checkpointing": True}),
    "fsdp x tp, from scratch": ("wide from scratch", 4, FSDP | TP | {"sync_each_batch": True}),
    "fsdp x cp": ("wide", 4, FSDP | CP | {"shard_group": 1}),
    "fsdp x tp x cp": ("wide lora", 4, FSDP | TP | CP),
    **{f"{job} in a pipeline": (job, 2, CONTIGUOUS) for job in (*DEEP, "lora", "lora on a new head", "adamw")},
    **{f"{job}, interleaved": (job, 2, PIPE | {"schedule": "interleaved"}) for job in DEEP},
    "gpipe with savers": ("t5", 2, PIPE | SAVERS | {"schedule": "gpipe"}),
    "sequential": ("unclipped", 2, PIPE | {"schedule": "sequential", "partitioner": "memory"}),
    "windowed pipeline": ("questions", 2, PIPE | {"attention": "windowed"}),
    "a pipeline under the scaler": ("fp16", 2, PIPE),
    "cuts inside blocks": ("tied", 4, CONTIGUOUS),
    "gpt2 mixed on 4": ("gpt2", 4, PIPE | {"partitioner": "mixed", "batch": 1}),
    "t5 interleaved on 4": ("t5", 4, PIPE | {"schedule": "interleaved"}),
    "led on 4": ("led", 4, CONTIGUOUS | {"checkpointing": True}),
    "two pipelines": ("classes", 4, PIPE | {"replicas": 2}),
}
# Each stops after step 2 in the first layout, and goes on in the second.
RESUMED = {
    "one to fsdp": ("adamw", (1, {}), (2, FSDP)),
    "fsdp to one": ("adamw", (2, FSDP), (1, {})),
    "fsdp to more": ("adamw", (2, FSDP), (4, FSDP)),
    "fsdp to ddp": ("adamw", (2, FSDP), (4, DDP)),
    "ddp to hybrid": ("adamw", (2, DDP), (4, {"shard_group": 2})),
    "adapters to more": ("lora", (2, FSDP), (4, FSDP)),
    "one to tp": ("wide", (1, {}), (2, TP)),
    "tp to fsdp x cp": ("wide", (2, TP), (4, FSDP | CP)),
    "tp to fsdp x tp": ("wide", (2, TP), (4, FSDP | TP)),
    "fsdp x tp to one": ("wide", (4, FSDP | TP), (1, {})),
    "adapters of fsdp x tp to one": ("wide lora", (4, FSDP | TP), (1, {})),
    "one to a pipeline": ("adamw", (1, {}), (2, PIPE)),
    "fsdp to a pipeline": ("adamw", (2, FSDP), (4, PIPE)),
    "a pipeline to a longer one": ("adamw", (2, PIPE), (4, PIPE)),
    "a pipeline to fsdp": ("adamw", (2, PIPE), (4, FSDP)),
    "a pipeline to one": ("lora", (2, PIPE), (1, {})),
}


def jobs_in(folder):
    """Answers differ in length, and the last step of an epoch has 3 examples, which leaves ranks without any."""
    pairs = [{"prompt": sentence(row, 3 + row % 5), "completion": sentence(-row, 1 + row % 7)} for row in range(19)]
    labelled = [{"text": sentence(row, 3 + row), "label": row % 3} for row in range(19)]
    context = " ".join(WORDS[:40])
    questions = [
        {"question": f"w{row}", "context": context, "answers": {"text": [f"w{row}"], "answer_start": [3 * row]}}
        for row in range(7)
    ]

    def data(name, rows):
        held_out = ranked.rows_file(folder / f"{name}-held-out.jsonl", rows[:5])
        return {"data": ranked.rows_file(folder / f"{name}.jsonl", rows), "eval_data": held_out, "eval_batch": 2}

    usual = {"steps": 4, "lr": 0.05, "optimizer": "sgd", "optimizer_arg": {"momentum": 0.9}, "max_grad_norm": 0.5}
    wide = {"tie_word_embeddings": True, "intermediate_size": 321}  # Several pages, so that there is some to trim.
    tied = usual | data("pairs", pairs) | {"model": ranked.model_folder(folder, "llama", "CausalLM", **wide)}
    classes = tied | data("labelled", labelled) | {"task": "sequence-classification"}
    (folder / "text.txt").write_text(sentence(0, 400))
    for row in range(11):
        (folder / "images" / str(row % 2)).mkdir(parents=True, exist_ok=True)
        image = Image.frombytes("RGB", (16, 16), random.Random(row).randbytes(768))
        image.save(folder / "images" / str(row % 2) / f"{row}.png")
    data_of = {
        "QuestionAnswering": data("questions", questions) | {"seq": 32, "stride": 4},
        "MaskedLM": {"data": str(folder / "text.txt"), "seq": 8},
        "ImageClassification": {"data": str(folder / "images")},
        "Seq2SeqLM": data("pairs", pairs) | {"target_seq": 8},
    }
    deep = {
        name: usual
        | data_of.get(head, data("pairs", pairs))
        | {"model": ranked.model_folder(folder, kind, head, **fields)}
        for name, (kind, head, fields) in DEEP.items()
    }
    # A row of its MLP spans several pages, so that there are columns to trim.
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 4098, "num_hidden_layers": 1}
    sliced = tied | {"model": ranked.model_folder(folder, "llama", "CausalLM", **wide | shape)}
    return deep | {
        "wide": sliced | {"optimizer": "adamw", "optimizer_arg": {"eps": 1e-5}, "lr": 1e-2, "weight_decay": 0.1},
        "wide lora": sliced | {"lora": 1, "lora_targets": "all-linear", "lr": 1.0},
        "wide lora on a new head": classes | {"model": sliced["model"], "lora": 3},
        "wide dropout": sliced | {"lora": 3, "lora_targets": "q_proj,up_proj", "lora_dropout": 0.5, "lr": 1.0},
        "wide packed": sliced | {"packing": True, "seq": 16},
        "wide from scratch": sliced | {"from_scratch": True},
        "dropout": deep["t5"] | {"set": {"dropout_rate": 0.3}},
        "tied": tied,
        "fp16": tied | {"precision": "amp-fp16"},
        "unclipped": tied | {"max_grad_norm": 0},
        "adamw": tied | {"optimizer": "adamw", "optimizer_arg": {}, "lr": 1e-2, "weight_decay": 0.1},
        "lora": tied | {"lora": 3, "lora_targets": "all-linear", "lr": 1.0},
        "lora on a new head": classes | {"lora": 3},
        "from scratch": tied | {"from_scratch": True},
        "classes": classes,
        "masked": usual
        | {"model": ranked.model_folder(folder, "bert", "MaskedLM"), "data": str(folder / "text.txt"), "seq": 8},
        "seq2seq": tied | {"model": ranked.model_folder(folder, "t5", "Seq2SeqLM"), "eval_generate": 3},
        "questions": usual
        | data("questions", questions)
        | {"model": ranked.model_folder(folder, "longformer", "QuestionAnswering"), "seq": 32, "stride": 4},
    }


class Runs:
    def __init__(self, folder, cases, resumed):
        self.folder, self.jobs, self._resumed = folder, jobs_in(folder), resumed
        used = dict.fromkeys(job for job, *_ in cases.values())
        self.alone = {job: ranked.train(self._options(job, f"alone {job}", 1, {})) for job in used}
        self.parallel = {}
        for count in sorted({ranks for _, ranks, _ in cases.values()}):
            wanted = {
                name: self._options(job, name, count, layout)
                for name, (job, ranks, layout) in cases.items()
                if ranks == count
            }
            self._run(count, wanted)
        self._run(1, {})

    def _options(self, job, name, count, layout):
        batch = layout.get("batch", 2)
        copies = layout.get("replicas", 1) if layout.get("parallel") == "pipeline" else count
        copies //= layout.get("tensor_parallel", 1) * layout.get("context_parallel", 1)
        sizes = {"batch": batch, "grad_accum": GLOBAL_BATCH // (batch * copies), "save_every": 2, "save_limit": 3}
        return self.jobs[job] | layout | sizes | {"output": str(self.folder / name)}

    def _run(self, count, wanted):
        for name, (job, first, (ranks, layout)) in self._resumed.items():
            if ranks == count:
                shutil.copytree(self._output_of(job, *first) / "checkpoint-2", self.folder / name / "checkpoint-2")
                wanted[name] = self._options(job, name, count, layout) | {"resume": True}
        if count == 1:
            self.parallel |= {name: ranked.train(options) for name, options in wanted.items()}
        else:
            self.parallel |= ranked.on_ranks(count, ranked.train_each, wanted)[0]

    def _output_of(self, job, count, layout):
        """Of an earlier run of that job and kind."""
        alike = (name for name, case in CASES.items() if case[:2] == (job, count) and layout.items() <= case[2].items())
        return self.folder / (next(alike) if count > 1 else f"alone {job}")

    def error(self, job, name):
        """A run that has new weights is measured from its second step, since its start is in no file."""
        has_own_start = any(word in job for word in ("lora", "from scratch", "classes", "wide dropout"))
        start = self.folder / f"alone {job}" / "checkpoint-2" if has_own_start else self.jobs[job]["model"]
        return ranked.update_error(start, self.alone[job].output, self.folder / name)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    dropping = {f"dropout on {count}": ("dropout", count, PIPE | SAVERS) for count in (2, 4)}
    return Runs(tmp_path_factory.mktemp("runs"), CASES | dropping, RESUMED)


@pytest.mark.parametrize("name", CASES)
def test_updates_losses_and_scores_equal_one_process(runs, name):
    job, count, _ = CASES[name]
    alone, parallel = runs.alone[job], runs.parallel[name]
    assert not isinstance(parallel, Exception), parallel
    assert parallel.world_size == count
    assert runs.error(job, name) < TOLERANCE
    assert parallel.loss == pytest.approx(alone.loss, rel=TOLERANCE)
    generates = parallel.recipe.parallel == "pipeline" and alone.job.task == "seq2seq"
    names = ["loss"] if generates else list(alone.metrics)
    assert [parallel.metrics[n] for n in names] == pytest.approx([alone.metrics[n] for n in names], rel=TOLERANCE)


def test_the_pipelines_were_cut_as_their_names_say(runs):
    assert [stage.rank for stage in runs.parallel["t5, interleaved"].recipe.partition.stages] == [0, 1, 0, 1]
    assert max(len(stage.sends) for stage in runs.parallel["t5 interleaved on 4"].recipe.partition.stages) >= 4
    assert any(part.endswith(".mlp") for part in runs.parallel["cuts inside blocks"].recipe.partition.parts)


def test_dropout_that_several_stages_repeat_draws_one_mask(runs):
    start, on_two, on_four = runs.jobs["dropout"]["model"], runs.folder / "dropout on 2", runs.folder / "dropout on 4"
    assert ranked.update_error(start, on_two, on_four) < TOLERANCE
    assert runs.error("t5", "dropout on 2") > 100 * TOLERANCE


def test_the_tolerance_tells_runs_apart(runs):
    assert runs.error("tied", "ddp, unclipped") > 100 * TOLERANCE


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_resumes_in_another_layout(runs, name):
    assert runs.parallel[name].resumed_from_step == 2
    assert runs.error(RESUMED[name][0], name) < TOLERANCE


def test_a_sharded_run_leaves_an_ordinary_model(runs):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        runs.folder / "fsdp on 4", output_loading_info=True
    )
    assert not any(report.values()) and model.config.architectures == ["LlamaForCausalLM"]
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_merge_gives_a_pipeline_checkpoints_model_and_refuses_a_damaged_one(runs, tmp_path):
    checkpoint = shutil.copytree(runs.folder / "gpt2, interleaved" / "checkpoint-2", tmp_path / "checkpoint")
    merged = memfit.merge(checkpoint, tmp_path / "merged")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values()) and model.lm_head.weight is model.get_input_embeddings().weight
    (checkpoint / "model.safetensors").write_bytes(b"")
    with pytest.raises(memfit.InputError, match="damaged"):
        memfit.merge(checkpoint, tmp_path / "again")


def test_the_base_of_sharded_adapters_is_whole(runs):
    alone, parallel = (
        ranked.weights(runs.folder / name / "base") for name in ("alone lora on a new head", "fsdp, lora on a new head")
    )
    assert alone.keys() == parallel.keys() and all(alone[name].equal(parallel[name]) for name in alone)


def test_another_global_batch_cannot_resume(runs):
    with pytest.raises(memfit.InputError, match="the global batch was 8 and is now 4"):
        ranked.train(runs.jobs["tied"] | {"output": runs.folder / "fsdp", "batch": 2, "grad_accum": 2, "resume": True})
