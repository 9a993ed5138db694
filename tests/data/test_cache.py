import errno
import os
import socket
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from corpora import everything, sentence

from memfit.core import storing
from memfit.core.errors import InputError
from memfit.data import store
from memfit.data.store import cached_store


def cache_folder():
    return storing.cache_folder() / "tokens"


def tokenizes(bench, path, **flags):
    reports = []
    corpus = bench.prepare("gpt2", path, progress=lambda *report: reports.append(report), **flags)
    return corpus, reports


def test_tokens_are_made_once_and_the_notes_kept(bench):
    path = bench.write("w1 w2\nw3 w4 w5 w6 w7\n")
    (first, reports), (second, none) = (tokenizes(bench, path, seq=4, line_by_line=True) for _ in range(2))
    assert reports[-1][1] == reports[-1][2] > 0 and not none
    assert (first.notes, first.fingerprint) == (second.notes, second.fingerprint)


@pytest.mark.parametrize("change", [{"seq": 3}, {"add_tokens": ("w1 w2",)}, {"eval_share": 0.5}, {}])
def test_a_change_is_not_served_from_the_cache(bench, change):
    flags = {"seq": 4, "line_by_line": True}
    first, _ = tokenizes(bench, bench.write("w1 w2\nw3 w4 w5 w6 w7\n"), **flags)
    path = bench.write("w1 w2\nw3 w4 w5 w6 w7\n" if change else "w1 w9\nw3 w4 w5 w6 w7\n")
    assert tokenizes(bench, path, **flags | change)[0].fingerprint != first.fingerprint


def test_blocks_of_another_length_share_the_tokens(bench):
    path = bench.write(sentence(0, 200))
    assert tokenizes(bench, path, seq=16)[1] and not tokenizes(bench, path, seq=32)[1]


@pytest.mark.parametrize("name", ["facts.json", "examples.arrow"])
def test_a_damaged_entry_is_made_again(bench, name):
    path = bench.write(sentence(0, 200))
    expected = everything(tokenizes(bench, path, seq=16)[0].training)["input_ids"]
    (file,) = cache_folder().glob(f"*/{name}")
    file.write_bytes(file.read_bytes()[:-8])
    assert torch.equal(everything(tokenizes(bench, path, seq=16)[0].training)["input_ids"], expected)


def test_a_full_disk_is_explained_and_leaves_no_entry(bench):
    def rows():
        yield {"input_ids": [1]}
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(InputError, match=r"No space left.*MEMFIT_CACHE"):
        cached_store("key", rows())
    assert not [entry for entry in cache_folder().iterdir() if entry.is_dir()]


def test_ranks_that_start_at_once_share_one_entry(bench):
    made = []

    def examples():
        made.append(True)
        yield from ({"input_ids": [row]} for row in range(2000))

    with ThreadPoolExecutor(3) as ranks:
        stores = list(ranks.map(lambda _: cached_store("key", examples()), range(3)))
    assert len(made) == 1 and [one.get("input_ids", 1999).tolist() for one in stores] == [[1999]] * 3


def test_local_data_uses_no_network_and_prints_nothing(bench, monkeypatch, capfd):
    calls = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address: calls.append(address) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda *address: calls.append(address))
    tokenizes(bench, bench.write([{"text": sentence(0, 200)}]), seq=16)
    assert not calls and tuple(capfd.readouterr()) == ("", "")


def test_tokens_are_read_across_the_batches_of_an_entry(bench, monkeypatch):
    monkeypatch.setattr(store, "_BATCH_ROWS", 2)
    rows = cached_store("key", ({"input_ids": range(start, start + 3)} for start in range(0, 21, 3)))
    spans = [(start, stop) for start in range(21) for stop in range(start + 1, 22)]
    assert all(rows.tokens(start, stop).tolist() == list(range(start, stop)) for start, stop in spans)


def old_entry(name, idle_days, size_bytes=1):
    entry = cache_folder() / name
    entry.mkdir(parents=True)
    (entry / "examples.arrow").write_bytes(bytes(size_bytes))
    for path in (cache_folder(), entry, *entry.iterdir()):
        path.chmod(0o755)
    os.utime(entry, (time.time() - idle_days * 86_400,) * 2)
    return entry


def test_only_the_owner_can_read_new_entries_and_those_already_there(bench):
    old_entry("a" * 32, idle_days=0)
    bench.prepare("gpt2", bench.write(sentence(0, 200)), seq=16)
    paths = [cache_folder(), *cache_folder().rglob("*")]
    assert len(paths) > 6 and [path for path in paths if path.stat().st_mode & 0o077] == []


def test_idle_entries_go_and_so_do_the_oldest_past_the_size(bench, monkeypatch):
    path = bench.write(sentence(0, 200))
    tokenizes(bench, path, seq=16)
    (used,) = cache_folder().glob("*/")
    os.utime(used, (0, 0))
    entries = [old_entry(letter * 32, days, 50_000) for letter, days in zip("abcd", (0, 2, 3, 15), strict=True)]
    foreign = old_entry("mine", idle_days=99)
    assert not tokenizes(bench, path, seq=16)[1]  # Using an entry keeps it.
    assert [entry.exists() for entry in (used, foreign, *entries)] == [True] * 5 + [False]
    monkeypatch.setattr(store, "_MAX_BYTES", 120_000)
    tokenizes(bench, path, seq=16)
    assert [entry.exists() for entry in entries] == [True, True, False, False]


def test_ram_does_not_grow_with_the_text(bench, monkeypatch):
    monkeypatch.setattr(store, "_BATCH_BYTES", 2**16)  # So that a short text fills several.
    line, peaks = sentence(0, 1000) + "\n", []
    for lines in (1, 100, 400):  # The first loads modules.
        path = bench.write(line * lines)
        tracemalloc.start()
        bench.prepare("gpt2", path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_rows_that_were_read_do_not_stay_in_ram(bench):
    rows = cached_store("key", ({"content": bytes(2**16)} for _ in range(1024)))
    before = psutil.Process().memory_info().rss
    assert sum(len(rows.get("content", row)) for row in range(1024)) == 2**26
    assert psutil.Process().memory_info().rss - before < 2**24
