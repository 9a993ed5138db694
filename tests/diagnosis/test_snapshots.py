"""Snapshots: the peak and its holders, growth, replays, and pickles that are not to be trusted."""

import gzip
import json
import os
import pickle

import pytest
import snapshots
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_errors import THIRD_PARTY_FILES, Recorder, needs_third_party_files
from snapshots import summed_peaks

import memfit
from memfit.core.units import MIB
from memfit.diagnosis import pickles
from memfit.diagnosis.pickles import load_plain
from memfit.diagnosis.snapshot_causes import diagnose_snapshot
from memfit.diagnosis.snapshots import read_recordings

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
plain_data = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=10,
)


def training(steps=5, leaked_bytes=0, layers=6):
    recorder = Recorder()
    recorder.allocate(100 * MIB, "run.py main", "net.py __init__")
    for step in range(steps):
        kept = [recorder.allocate(50 * MIB, "run.py main", "net.py forward") for _ in range(layers)]
        gradients = recorder.allocate(100 * MIB, "run.py main", "torch/_tensor.py backward")
        recorder.free(*kept)
        if step == 0:
            recorder.allocate(60 * MIB, "run.py main", "torch/optim/adam.py step")
        recorder.free(gradients)
        if leaked_bytes:
            recorder.allocate(leaked_bytes, "run.py main", "run.py remember")
    return recorder


def explain(snapshot):
    return diagnose_snapshot(read_recordings(snapshot, "it"), None, "it")[0]


def test_the_peak_and_who_held_it(tmp_path):
    diagnosis = memfit.explain(training().save(tmp_path / "a.pickle"))
    (summary,) = diagnosis.snapshots
    assert (summary.peak_allocated_bytes, summary.peak_reserved_bytes) == (560 * MIB, 560 * MIB)
    assert {kind.split()[0]: size // MIB for kind, size in summary.bytes_by_kind.items()} == {
        "activations": 300,
        "weights": 100,
        "gradients": 100,
        "optimizer": 60,
    }
    assert (summary.holders[0].where, summary.holders[0].blocks) == ("net.py:7 in forward", 6)
    assert (diagnosis.cause, summary.growth.bytes_per_step, summary.growth.is_steady) == ("activations", 0, False)
    assert max(point.allocated_bytes for point in summary.timeline) == 560 * MIB


@pytest.mark.parametrize("lost_events", [2, 7, 31, 60])
def test_a_trace_that_lost_its_start_has_the_same_peak(lost_events):
    snapshot = training().snapshot()
    del snapshot["device_traces"][0][:lost_events]
    (summary,) = explain(snapshot).snapshots
    assert (summary.peak_allocated_bytes, summary.peak_reserved_bytes) == (560 * MIB, 560 * MIB)
    assert summary.start_allocated_bytes >= 100 * MIB


def test_a_leak_is_found_with_its_line():
    diagnosis = explain(training(leaked_bytes=16 * MIB).snapshot())
    growth = diagnosis.snapshots[0].growth
    assert (diagnosis.cause, growth.bytes_per_step, growth.holders[0].where) == (
        "leak",
        16 * MIB,
        "run.py:7 in remember",
    )


def test_the_layers_of_one_forward_pass_are_no_leak():
    recorder = Recorder()
    for _ in range(24):
        recorder.free(recorder.allocate(8 * MIB, "net.py forward", "net.py scratch"))
        recorder.allocate(50 * MIB, "net.py forward")
    diagnosis = explain(recorder.snapshot())
    assert (diagnosis.cause, diagnosis.snapshots[0].growth) == ("activations", None)


@pytest.mark.parametrize(
    ("request_mib", "cause", "helps"), [(900, "fragmentation", True), (1500, "activations", False)]
)
def test_a_replay_says_whether_a_setting_serves_the_failed_request(request_mib, cause, helps):
    """A small block pins a segment of 1,000 MiB, on a card of 1,200."""
    rows = [
        {"action": "segment_alloc", "size": 1000 * MIB},
        {"action": "alloc", "size": 1000 * MIB},
        {"action": "free_completed", "size": 1000 * MIB},
        {"action": "alloc", "size": 120 * MIB},
        {"action": "oom", "size": request_mib * MIB, "device_free": 200 * MIB},
    ]
    blocks = [{"size": 120 * MIB, "state": "active_allocated"}, {"size": 880 * MIB, "state": "inactive"}]
    segments = [{"device": 0, "address": 0, "total_size": 1000 * MIB, "blocks": blocks}]
    diagnosis = explain({"segments": segments, "device_traces": [[row | {"addr": 0} for row in rows]]})
    (summary,) = diagnosis.snapshots
    assert (diagnosis.cause, diagnosis.allocator_hint_helps) == (cause, helps)
    assert (diagnosis.requested_bytes, summary.stranded_bytes) == (request_mib * MIB, 880 * MIB)
    assert summary.replays[0].serves_failed_request is False


def test_two_snapshots_are_compared(run, tmp_path):
    first, second = training().save(tmp_path / "a"), training(layers=8).save(tmp_path / "b")
    status, out, _ = run("explain", first, "--compare", second)
    assert status == 0
    assert "net.py:7 in forward 300.00 MiB 400.00 MiB +100.00 MiB" in " ".join(out.split())
    assert "The second peaks at" in out and "MiB more." in " ".join(out.split())
    assert "Choose from: 0" in run("explain", first, "--device-index", 3)[2]


def test_a_frames_codes_stay_text(run, tmp_path):
    recorder = Recorder()
    recorder.allocate(MIB, "\x1b[2J[red].py forward")
    status, out, _ = run("explain", recorder.save(tmp_path / "a"))
    assert status == 0 and r"\x1b[2J[red].py" in out


class _Call:
    def __reduce__(self):
        return os.mkdir, ("made",)


REFUSED = {
    "a call": (pickle.dumps({"segments": _Call()}), "Nothing in it was run"),
    "a class": (pickle.dumps({"segments": Recorder}, protocol=2), "only plain data"),
    "cut off": (pickle.dumps(training().snapshot())[:-9], "cut off"),
    "a nested key": (b"\x80\x04})" + b"\x85" * 100_000 + b"K\x01s.", "damaged"),
    "deep": (b"\x80\x04)" + b"\x85" * 100_000 + b".", "nested more than"),
    "a cycle": (b"\x80\x04]\x94h\x00a.", "nested more than"),
    "a huge length": (b"\x80\x04X\xff\xff\xff\x7fab", "cut off"),
    "a huge memo": (b"\x80\x04]r\xff\xff\xff\x7f.", "empty snapshot"),
    "one list many times": (pickle.dumps({"segments": [], "device_traces": [[{}] * 3000] * 3000}), "past the limit"),
    "something else": (pickle.dumps({"weights": [1.0]}), "no segments"),
    "a bad size": (pickle.dumps({"segments": [{"address": 1, "blocks": [{"size": "1"}]}]}), "number for size"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_strangers_pickle_is_refused(name, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content, words = REFUSED[name]
    (tmp_path / "it").write_bytes(content)
    status, _, err = run("explain", "it")
    assert status == 2 and words in err and not (tmp_path / "made").exists()


def test_the_size_is_limited_after_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "_MAX_BYTES", MIB)
    (tmp_path / "it").write_bytes(gzip.compress(pickle.dumps("a" * 2 * MIB)))
    with pytest.raises(memfit.InputError, match="past the limit"):
        memfit.explain(tmp_path / "it")


@settings(seeded, max_examples=60)
@given(plain_data, st.integers(2, 5))
def test_plain_data_loads_as_pickle_loads_it(value, protocol):
    assert load_plain([pickle.dumps(value, protocol)], "it") == value


@seeded
@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_snapshot_is_explained_or_refused(changes):
    recorder = training(steps=3, layers=1)
    recorder.refuse(500 * MIB, MIB)
    content = bytearray(pickle.dumps(recorder.snapshot()))
    for position, byte in changes:
        content[position % len(content)] = byte
    try:
        (summary,) = explain(load_plain([bytes(content)], "it")).snapshots
    except memfit.InputError as error:
        assert str(error).startswith("it ")
    else:
        assert sum(summary.bytes_by_kind.values()) == summary.peak_allocated_bytes


@needs_third_party_files
def test_real_peaks_equal_an_independent_sum():
    for row in json.loads((THIRD_PARTY_FILES / "snapshots" / "index.json").read_text()):
        snapshot = snapshots.load(THIRD_PARTY_FILES / "snapshots" / row["file"])
        own = next(each for each in read_recordings(snapshot, "it") if each.device_index == row["device"])
        assert (max(own.levels()), own.peak_reserved_bytes) == summed_peaks(snapshot, row["device"]), row["file"]
