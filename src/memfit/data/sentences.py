"""Tokenize records that make one row each: lines, labelled texts, and sources with their targets."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from memfit.data.portions import grouped
from memfit.data.records import Labelled, Pair, Text
from memfit.data.setup import Setup
from memfit.data.store import Row
from memfit.data.tally import Tally


def encode_lines(records: Iterable[Text], setup: Setup, tally: Tally) -> Iterator[Row]:
    is_causal = setup.job.task == "causal-lm"
    before, after = setup.frame[0], setup.ending if is_causal else setup.frame[1]
    for group in grouped(records):
        texts = [setup.clipped(record.text, setup.seq).rstrip("\r\n") for record in group]
        encoded = setup.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for record, words in zip(group, encoded, strict=True):
            ids = before + words + after
            if not words or (is_causal and len(ids) < 2):
                tally.count("have no token to predict, and are skipped", record.where)
                continue
            if len(ids) > setup.seq:
                tally.cut("--seq", setup.seq, record.where)
                ids = ids[: setup.seq] if is_causal else _cut(ids, setup.seq, after)  # A cut line did not end there.
            yield {"input_ids": ids}


def encode_labelled(records: Iterable[Labelled], setup: Setup, tally: Tally) -> Iterator[Row]:
    options = {"return_token_type_ids": True, "verbose": False}
    clip = functools.partial(setup.clipped, tokens=setup.seq, side=setup.tokenizer.truncation_side)
    for group in grouped(records):
        texts = [clip(one.text) if one.pair is None else (clip(one.text), clip(one.pair)) for one in group]
        rows = _encode_each(setup.tokenizer, texts, options)
        for record, text, row in zip(group, texts, rows, strict=True):
            if len(row["input_ids"]) > setup.seq:
                tally.cut("--seq", setup.seq, record.where)
                limit = {"truncation": "longest_first", "max_length": setup.seq}
                (row,) = _encode_each(setup.tokenizer, [text], options | limit)
            if not row["input_ids"]:
                tally.lose("have no tokens", record.where)
                continue
            types = {"types": bytes(row["token_type_ids"])} if setup.takes_token_types else {}
            yield {"input_ids": row["input_ids"], "label": record.label.encode(), **types}


def encode_pairs(records: Iterable[Pair], setup: Setup, tally: Tally) -> Iterator[Row]:
    prefix = setup.options.prefix or ""
    for group in grouped(records):
        texts = [prefix + setup.clipped(record.source, setup.seq) for record in group]
        sources = setup.tokenizer(texts, verbose=False)["input_ids"]
        targets = encode_targets([record.target for record in group], [record.where for record in group], setup, tally)
        for record, source, target in zip(group, sources, targets, strict=True):
            if not source or not target:
                tally.lose("have no tokens", record.where)
                continue
            if len(source) > setup.seq:
                tally.cut("--seq", setup.seq, record.where)
                source = _cut(source, setup.seq, setup.frame[1])
            yield {"input_ids": source, "target_ids": target, "reference": record.target.encode()}


def encode_targets(texts: list[str], places: list[str], setup: Setup, tally: Tally) -> list[list[int]]:
    limit = setup.job.target_seq
    assert limit is not None
    ending = [] if setup.frame[1] else setup.ending
    texts = [setup.clipped(text, limit) for text in texts]
    targets = [ids + ending for ids in setup.tokenizer(text_target=texts, verbose=False)["input_ids"]]
    for where, ids in zip(places, targets, strict=True):
        if len(ids) > limit:
            tally.cut("--target-seq", limit, where)
    return [_cut(ids, limit, ids[len(ids) - len(setup.ending) :]) if len(ids) > limit else ids for ids in targets]


def _encode_each(tokenizer: Any, texts: list[Any], options: dict[str, Any]) -> list[dict[str, list[int]]]:
    if len({type(text) for text in texts}) > 1:  # One call takes either texts or pairs.
        return [row for text in texts for row in _encode_each(tokenizer, [text], options)]
    columns = [texts] if isinstance(texts[0], str) else [list(column) for column in zip(*texts, strict=True)]
    encoded = tokenizer(*columns, **options)
    return [{name: rows[place] for name, rows in encoded.items()} for place in range(len(texts))]


def _cut(ids: list[int], length: int, ending: list[int]) -> list[int]:
    return (ids[: max(0, length - len(ending))] + ending)[:length]
