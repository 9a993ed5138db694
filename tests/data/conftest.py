import pytest
from corpora import Bench

from memfit.core.data import Data
from memfit.data.reading.sources import open_source


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes a file in the working folder, so that messages name it briefly."""
    monkeypatch.chdir(tmp_path)

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return save


@pytest.fixture
def read():
    """The records without their places. `read.source` and `read.notes` are those of the latest call."""

    def read(name, task, split="train", **flags):
        read.source = open_source(name, Data(**flags), split)
        read.records = list(read.source.records(task))
        read.notes = " ".join(read.source.notes)
        assert {type(record) for record in read.records} == {read.source.kind(task)}
        done, total = read.source.progress()
        assert done == total
        return [tuple(field for field in record[1:] if field != {}) for record in read.records]

    return read


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMFIT_CACHE", str(tmp_path / "cache"))
    return Bench(tmp_path)
