import pytest
from corpora import Bench

from memfit.core.data import Data
from memfit.data.formats import format_of
from memfit.data.records import Notes
from memfit.data.sources import open_source
from memfit.tasks.base.task import find_task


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
    """The records without their places. Its attributes, such as `read.notes`, are those of the latest call."""

    def read(name, task, is_evaluation=False, **flags):
        read.source = open_source(name, options := Data(**flags), is_evaluation)
        format, notes = format_of(find_task(task)), Notes(name, options.refuses_unusable)
        read.records = list(read.source.records(format, notes))
        read.sentences, read.notes, read.class_names = notes.sentences(), " ".join(notes.sentences()), notes.class_names
        assert {type(record) for record in read.records} == {read.source.kind(format)}
        done, total = read.source.progress()
        assert done == total
        return [tuple(field for field in record[1:] if field != {}) for record in read.records]

    return read


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMFIT_CACHE", str(tmp_path / "cache"))
    return Bench(tmp_path)
