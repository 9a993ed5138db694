"""Tiny tokenizers, models and data files for the tests of tasks."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from memfit.core.data import Data
from memfit.core.job import Job, Recipe
from memfit.data.preparing import prepare
from memfit.models.sources import ModelSource
from memfit.tasks.base.resolve import resolve
from memfit.training.scoring import evaluate

WORDS = [f"w{number}" for number in range(80)]
TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
PAIR = {"prompt": "w1", "completion": "w2"}
CLASSES = {"problem_type": "single_label_classification"}
_SHAPE = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_ENCODER = _SHAPE | {"num_attention_heads": 2, "pad_token_id": 0}
_TWO_STACKS = {"vocab_size": 128, "d_model": 32, "pad_token_id": 0, "eos_token_id": 2, "bos_token_id": 1} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
MODELS = {
    "llama": _SHAPE | {"num_attention_heads": 2},
    "gpt2": {"vocab_size": 128, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 2},
    "bert": _ENCODER,
    "longformer": _ENCODER | {"attention_window": 8, "sep_token_id": 2},
    "t5": {"vocab_size": 128, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    | {"eos_token_id": 2, "decoder_start_token_id": 0},
    "bart": _TWO_STACKS,
    "mbart": _TWO_STACKS,
    "m2m_100": _TWO_STACKS,
    "vit": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"image_size": 16, "patch_size": 8},
}
_FRAMES = {
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "longformer": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "t5": ("$A </s>", "$A </s> $B </s>"),
    "llama": ("<s> $A", "<s> $A <s> $B"),
    "gpt2": ("$A", "$A $B"),
}


def word_tokenizer(model_type, template=None):
    """One token a word, with the special tokens and habits of that model's own."""
    specials = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", "<turn>", "<end>"]
    others = ["user", "assistant", "system", "User", "Assistant", ":", "question", "context", "think", "tool"]
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(specials + others + WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece(cleanup=False)
    backend.add_special_tokens(specials)
    single, pair = _FRAMES.get(model_type, _FRAMES["longformer"])
    backend.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 1), ("</s>", 2)])
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    if model_type not in ("gpt2", "llama"):
        roles |= {"pad_token": "<pad>", "mask_token": "<mask>", "cls_token": "<s>", "sep_token": "</s>"}
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if model_type == "bert" else [])]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, model_input_names=names, **roles
    )


def sentence(seed, length):
    return " ".join(random.Random(seed).choices(WORDS, k=length))


def no_progress(*_):
    pass


class Bench:
    """Writes data into a folder, and prepares it for a tiny model."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, content, name=None):
        """Text, bytes, or rows for JSON Lines."""
        path = self.folder / (name or ("rows.jsonl" if isinstance(content, list) else "text.txt"))
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def prepare(self, model_type, data, template=None, fields=None, verb=prepare, progress=no_progress, **flags):
        self.source = ModelSource({"model_type": model_type} | MODELS[model_type] | (fields or {}))
        own = None
        if model_type != "vit":
            own = str(self.folder / "own")
            word_tokenizer(model_type, template).save_pretrained(own)
        data_flags = {name: flags.pop(name) for name in Data.__dataclass_fields__ if name in flags}
        options = Data(data=str(data), **data_flags)
        return verb(options, Job(model_type, **flags), self.source, own, progress)

    def model(self, corpus):
        torch.manual_seed(0)
        return resolve(self.source, corpus.job).build_model()


def score(model, corpus):
    return evaluate(model, corpus, Recipe(), torch.device("cpu"), no_progress)


def everything(examples, seed=0):
    return examples.batch(range(len(examples)), seed)


def words(corpus, ids):
    return " ".join(corpus.preprocessor.convert_ids_to_tokens([token for token in ids.tolist() if token >= 0]))


def said(corpus):
    return "\n".join(corpus.notes)


def table(labels, first=0):
    return "text,label\n" + "".join(f"{sentence(row, 3)},{label}\n" for row, label in enumerate(labels, first))


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def folder(bench, *names):
    """Each file has its own number of rows: 2, 4, 8 and so on."""
    for place, name in enumerate(names, 1):
        (bench.folder / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        rows = [{"text": sentence(row, 3), "label": row % 2} for row in range(2**place)]
        bench.write(json.dumps(rows) if name.endswith(".json") else table([0, 1] * 2 ** (place - 1)), f"d/{name}")
    return bench.folder / "d"


def learned(corpus):
    """Each example's text, and its part that the loss is on."""
    batch = everything(corpus.training)
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    return [(words(corpus, ids[mask == 1]), words(corpus, labels)) for ids, mask, labels in rows]
