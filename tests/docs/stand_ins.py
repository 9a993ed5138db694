"""Small stand-ins for the files, hub models and Python names that the pages take for granted."""

import functools
import gzip
import importlib
import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from corpora import MODELS, sentence, word_tokenizer
from docs.pages import ROOT
from memory_errors import Recorder, traceback

from memfit.core.units import MIB

_TRAIN_SCRIPT = """\
import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=2)
batch = parser.parse_known_args()[0].batch
model = GPT2LMHeadModel(GPT2Config(vocab_size=128, n_embd=32, n_layer=1, n_head=2))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(5, 128, (128, 32))]
Trainer(model, TrainingArguments("out", per_device_train_batch_size=batch), train_dataset=rows).train()
"""
_FSDP_CONFIG = """\
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
"""
# The figures of the LED log that docs/accuracy.md cites.
_LED_LOG = (
    "***** Running training *****\n"
    "  Instantaneous batch size per device = 2\n"
    "  Total train batch size (w. parallel, distributed & accumulation) = 8\n"
    "  Gradient Accumulation steps = 4\n"
    + traceback(
        "transformers/trainer.py compute_loss outputs = model(**inputs)",
        "torch/amp/autocast_mode.py decorate_autocast return func(*args, **kwargs)",
        "transformers/models/led/modeling_led.py forward outputs = self.led(",
        "transformers/models/led/modeling_led.py _compute_attn_output_with_global_indices output = self._sliding(",
        "transformers/models/led/modeling_led.py _pad_and_diagonalize states = nn.functional.pad(",
    )
    + "RuntimeError: CUDA out of memory. Tried to allocate 578.00 MiB (GPU 0; 15.90 GiB total capacity; "
    "13.93 GiB already allocated; 175.75 MiB free; 14.83 GiB reserved in total by PyTorch)\n"
)


def _text(text):
    return lambda path: path.write_text(text)


def _json_lines(source, target):
    return "".join(json.dumps({source: sentence(i, 20), target: sentence(-i, 5)}) + "\n" for i in range(16))


def _snapshot(path, tensors):
    recorder = Recorder()
    for _ in range(tensors):
        recorder.allocate(64 * MIB, "train.py main")
    recorder.save(path)


def _tiny(auto_class, model_type, **fields):
    return auto_class.from_config(transformers.AutoConfig.for_model(model_type, **MODELS[model_type] | fields))


def _pretrained(auto_class, model_type, **fields):
    """A folder wins over a hub id of the same name."""

    def write(path):
        _tiny(auto_class, model_type, **fields).save_pretrained(path)
        word_tokenizer(model_type).save_pretrained(path)

    return write


_GPT2 = _pretrained(transformers.AutoModelForCausalLM, "gpt2", n_layer=2)
_FILES = {
    "notes.txt": _text(sentence(0, 6000)),
    "papers.jsonl": _text(_json_lines("article", "summary")),
    "pairs.jsonl.gz": lambda path: path.write_bytes(gzip.compress(_json_lines("en", "de").encode())),
    "reviews.csv": _text("text,stars\n" + "".join(f"{sentence(i, 9)},{i % 5 + 1}\n" for i in range(20))),
    "train.py": _text(_TRAIN_SCRIPT),
    "fsdp.yaml": _text(_FSDP_CONFIG),
    "train.log": _text(_LED_LOG),
    "before.pickle": functools.partial(_snapshot, tensors=2),
    "after.pickle": functools.partial(_snapshot, tensors=3),
    "examples": lambda path: shutil.copytree(ROOT / "examples", path),
    "distilbert/distilgpt2": _GPT2,
    "openai-community/gpt2": _GPT2,
    "distilbert/distilbert-base-uncased": _pretrained(transformers.AutoModelForMaskedLM, "bert"),
    "google-t5/t5-small": _pretrained(transformers.AutoModelForSeq2SeqLM, "t5"),
}


def fill(folder, code):
    for name, write in _FILES.items():
        if name in code:
            Path(folder, name).parent.mkdir(exist_ok=True)
            write(Path(folder, name))


def _rows():
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(5, 128, (16, 32))]


def _arguments():
    return transformers.TrainingArguments("out", per_device_train_batch_size=2, max_steps=8)


def _trainer():
    return transformers.Trainer(_tiny(transformers.AutoModelForCausalLM, "gpt2"), _arguments(), train_dataset=_rows())


def _led():
    """LED takes every saver."""
    return transformers.LEDForConditionalGeneration(transformers.LEDConfig(**MODELS["bart"], attention_window=8))


_NAMES = {
    **{name: functools.partial(importlib.import_module, name) for name in ("memfit", "torch", "lightning")},
    **{name: functools.partial(getattr, transformers, name) for name in ("Trainer", "AutoModelForCausalLM")},
    "model": _led,
    "trainer": _trainer,
    "args": _arguments,
    "data": _rows,
    "batches": lambda: torch.utils.data.DataLoader(_rows(), batch_size=8),
}


def define(names, code):
    for name in (set(re.findall(r"\w+", code)) & _NAMES.keys()) - names.keys():
        names[name] = _NAMES[name]()
