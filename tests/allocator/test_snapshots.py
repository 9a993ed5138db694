"""The model against what PyTorch recorded on real GPUs."""

import gzip
import pickle
from pathlib import Path

import pytest
import snapshots
from memory_errors import NO_THIRD_PARTY_FILES, THIRD_PARTY_FILES

from memfit.allocator import segments


@pytest.fixture(scope="module")
def results():
    if not THIRD_PARTY_FILES.is_dir():
        pytest.skip(NO_THIRD_PARTY_FILES)
    return snapshots.compare_all()


def test_every_address_is_reproduced(results):
    assert results
    assert [row.name for row in results if row.same_address != row.requests] == []


def test_reserved_bytes_are_right_after_every_request(results):
    assert [row.name for row in results if row.same_reserved != row.requests or row.error] == []


def test_the_model_retries_by_itself_where_the_card_filled(results):
    assert {row.name: row.retries for row in results if row.retries} == {"nca-near-capacity": 1}


def test_a_wrong_rule_is_noticed(results, monkeypatch):
    monkeypatch.setattr(segments.FixedSegments, "should_split", lambda self, block, size: block.size_bytes > size)
    assert any(row.same_address < row.requests for row in snapshots.compare_all())


def test_only_plain_data_is_unpickled(tmp_path):
    path = tmp_path / "snapshot.pickle.gz"
    path.write_bytes(gzip.compress(pickle.dumps({"segments": Path()})))
    with pytest.raises(pickle.UnpicklingError, match="only plain data"):
        snapshots.load(path)
