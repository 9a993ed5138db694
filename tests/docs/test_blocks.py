"""The commands and snippets that the pages show do what the pages say."""

import os
import sys
from pathlib import Path

import pytest
from docs.pages import RUN_PAGES, blocks_of, name_of

from memfit.process.lazy import lazy_imports
from memfit.process.worker import NO_GPU, Worker

with lazy_imports():
    from docs.running import first_failure as find_failure

pytestmark = pytest.mark.slow


def has_blocks_to_run(page):
    return any(block.language in ("sh", "python") and not block.is_left_out for block in blocks_of(page))


@pytest.fixture(scope="module")
def first_failure():
    variables = {
        "HF_HUB_OFFLINE": "1",
        "COLUMNS": "200",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    with Worker(NO_GPU | variables) as worker:
        yield lambda page, folder: worker.call(find_failure, page, folder)


@pytest.mark.parametrize("page", list(filter(has_blocks_to_run, RUN_PAGES)), ids=name_of)
def test_a_page_runs(first_failure, page, tmp_path):
    if failure := first_failure(page, tmp_path):
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nmemfit estimate gpt2 --device t5\nmemfit devices\n```", "[2, 0], not [0, 0]"),
        ("```sh\nfalse\ntrue\n```", "[1], not [0]"),
        ("<!-- exits with 1 -->\n```sh\nmemfit devices\n```", "[0], not [1]"),
        ("```sh\necho 1 2\n```\n\n```text\n2\n1\n```", "lacks the line '1'"),
        ("```sh\necho 12.5 GiB\n```\n\n```text\n2.5 GiB\n```", "lacks the line"),
        ("```python\nmemfit.guess()\n```", "AttributeError"),
    ],
)
def test_a_wrong_page_fails(first_failure, tmp_path, text, complaint):
    (page := tmp_path / "page.md").write_text(text)
    assert complaint in first_failure(page, tmp_path)
