"""The jobs and budgets on which plans are really run. It was fixed before the planner was tuned: add, never swap."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import memfit

BUDGET_SHARES = 0.9, 0.7, 0.55, 0.4

# Real models have 30 to 60 words for each unit of width, and heads of 64. Everything else is the family's default.
_WORDS, _POSITIONS = 6144, 4096
_USUAL = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 512}
_TEXT = _USUAL | {"vocab_size": _WORDS, "max_position_embeddings": _POSITIONS}
_SIDES = {"layers": 3, "attention_heads": 2, "ffn_dim": 512}
_BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _SIDES.items()}
_BART |= {"vocab_size": _WORDS, "d_model": 128}
_T5 = {"d_model": 128, "d_ff": 512, "num_layers": 3, "num_heads": 2, "decoder_start_token_id": 0}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("causal-lm", _TEXT | {"num_key_value_heads": 1}),
    "qwen3": ("causal-lm", _TEXT | {"num_key_value_heads": 1, "head_dim": 64, "tie_word_embeddings": True}),
    "gpt2": ("causal-lm", {"vocab_size": _WORDS, "n_embd": 128, "n_layer": 4, "n_head": 2, "n_positions": _POSITIONS}),
    "gpt_neox": ("causal-lm", _TEXT),
    "bert": ("masked-lm", _TEXT),
    "roberta": ("sequence-classification", _TEXT),
    "t5": ("seq2seq", _T5 | {"vocab_size": _WORDS}),
    "bart": ("seq2seq", _BART | {"max_position_embeddings": _POSITIONS}),
    "vit": ("image-classification", _USUAL | {"patch_size": 4}),
    "longformer": ("masked-lm", _TEXT | {"attention_window": 128}),
    "led": ("seq2seq", _BART | {"attention_window": 128, "max_encoder_position_embeddings": _POSITIONS}),
}
# Many short rows, which accumulation alone can fit, and one long row, which it cannot.
SHAPES = {8: 256, 1: 1024}
QUICK_SHAPES = {2: 256}


@dataclass(frozen=True)
class Case:
    family: str
    folder: str
    global_batch: int
    options: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.family}, {self.global_batch} x {self.options.get('seq') or self.options['image_size']}"

    def estimate(self, **recipe: Any) -> memfit.Forecast:
        return memfit.estimate(self.folder, "cpu", **self.options, **recipe)

    def plan(self, budget_bytes: int) -> memfit.Plan | None:
        job = self.options | {"global_batch": self.global_batch}
        try:
            return memfit.plan(self.folder, "cpu", memory=f"{budget_bytes}B", quiet=True, **job)
        except memfit.DoesNotFitError:
            return None

    def splits(self) -> list[dict[str, int]]:
        """Each way to make up the global batch, the smallest micro-batch first."""
        batches = (batch for batch in range(1, self.global_batch + 1) if self.global_batch % batch == 0)
        return [{"batch": batch, "grad_accum": self.global_batch // batch} for batch in batches]


def cases(folder: Path, shapes: dict[int, int] = SHAPES, **changes: Any) -> Iterator[Case]:
    for family, (task, fields) in FAMILIES.items():
        (folder / family).mkdir(parents=True, exist_ok=True)
        config = fields | {name: value for name, value in changes.items() if name in fields} | {"model_type": family}
        (folder / family / "config.json").write_text(json.dumps(config))
        for global_batch, tokens in shapes.items():
            lengths = {"image_size": 4 * int(tokens**0.5)} if task == "image-classification" else {"seq": tokens}
            lengths |= {"target_seq": tokens // 4} if task == "seq2seq" else {}
            yield Case(family, str(folder / family), global_batch, {"task": task, **lengths})
