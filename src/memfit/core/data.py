"""What a run is trained on, and how its files are read. Flags, Python arguments and help derive from these fields."""

import os
from dataclasses import dataclass, replace
from typing import Any

from memfit.core.errors import InputError
from memfit.core.options import COUNT, NAMES, SHARE, SWITCH, Reader, flag, read_options

BYTES = "bytes"
"""In place of a tokenizer: the file's raw bytes are the tokens."""


def _text(metavar: str, help: str) -> Any:
    reader = Reader(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else str(value), metavar)
    return flag(None, reader, help)


@dataclass(frozen=True)
class Data:
    data: str | None = _text("FILE", "A file, a folder, or the name of a data set on the hub.")
    eval_data: str | None = _text("FILE", "Held-out data, in any of the same forms.")
    eval_share: float | None = flag(None, SHARE, "Hold this share of --data out for evaluation, such as 0.05.")
    encoding: str | None = _text("NAME", "The files' text encoding, such as cp1252 or utf-16. UTF-8 when absent.")
    text_column: str | None = _text("NAME", "The text, source, prompt, messages, question or image.")
    pair_column: str | None = _text("NAME", "The second text of a pair, or the context of a question.")
    label_column: str | None = _text("NAME", "The label, target, completion or answers.")
    prefix: str | None = _text("TEXT", "Put before each source in seq2seq, as T5 expects: 'summarize: '.")
    line_by_line: bool = flag(False, SWITCH, "Each line of text is an example of its own.")
    packing: bool = flag(False, SWITCH, "Fill each row with several chats or lines, which never see each other.")
    stride: int | None = flag(
        None, COUNT, "Tokens shared by the pieces of a long context. A quarter of --seq when absent."
    )
    mlm_probability: float = flag(0.15, SHARE, "The share of tokens that masked-lm hides.")
    tokenizer: str | None = _text("NAME", "A hub id, a folder, or `bytes`. The model's own when absent.")
    add_tokens: tuple[str, ...] = flag((), NAMES, "New tokens. The embeddings grow for them.")
    skip_unusable: bool = flag(False, SWITCH, "Leave out rows and files that cannot be used, instead of stopping.")
    legacy_reading: bool = False
    """For a run whose checkpoints lack this field. It keeps its examples, so its data is read by the rules it had."""

    @property
    def columns(self) -> list[str]:
        """Those that flags name."""
        return [name for name in (self.text_column, self.pair_column, self.label_column) if name]

    @property
    def refuses_unusable(self) -> bool:
        return not (self.skip_unusable or self.legacy_reading)

    def __post_init__(self) -> None:
        read_options(self)
        if self.eval_share is not None and not 0 < self.eval_share < 1:
            raise InputError("--eval-share lies between 0 and 1, such as 0.05.")
        if self.eval_share and self.eval_data:
            raise InputError("--eval-data and --eval-share both give held-out data. Leave one out.")
        if not 0 < self.mlm_probability < 1:
            raise InputError("--mlm-probability lies between 0 and 1, such as 0.15.")

    def resolved(self) -> "Data":
        """With whole paths for whatever is on the disk."""
        names = {name: getattr(self, name) for name in ("data", "eval_data", "tokenizer")}
        paths = {name: os.path.expanduser(value) for name, value in names.items() if value and value != BYTES}  # noqa: PTH111
        whole: dict[str, Any] = {name: os.path.abspath(path) for name, path in paths.items() if os.path.exists(path)}  # noqa: PTH100, PTH110
        return replace(self, **whole)
