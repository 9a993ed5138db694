"""The same failure, however it was wrapped, saved or sent."""

import bz2
import gzip
import html
import io
import json
import lzma
import subprocess
import sys
import textwrap
import tracemalloc
from itertools import chain, repeat, zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_errors import SITE, message, traceback
from rich.console import Console
from rich.traceback import Frame, Stack, Trace, Traceback

import memfit
from memfit.core.units import GIB, MIB
from memfit.diagnosis.incident import read_log
from memfit.diagnosis.logs import PIECE_SIZE

MESSAGE = message(requested=4 * GIB, allocated=21 * GIB, free=2 * GIB)
LOG = traceback("transformers/loss/loss_utils.py fixed_cross_entropy loss = F.cross_entropy(source, target)") + MESSAGE
OTHER_RANK = traceback("torch/optim/adam.py step adam(") + "RuntimeError: NCCL communicator was aborted"
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def prefixed(prefix, text=LOG):
    return [prefix + line for line in text.splitlines()]


def boxed(width):
    frames = [Frame(f"{SITE}/transformers/loss/loss_utils.py", 1234, "fixed_cross_entropy")]
    console = Console(file=io.StringIO(), width=width, force_terminal=True)
    console.print(Traceback(Trace([Stack("OutOfMemoryError", MESSAGE.partition(": ")[2], frames=frames)])))
    return console.file.getvalue()


def notebook(output):
    cells = [{"cell_type": "markdown", "source": [message(requested=GIB)]}]
    return json.dumps({"cells": [*cells, {"cell_type": "code", "source": ["run()"], "outputs": [output]}]}, indent=1)


def drawn(*rows):
    return "\n".join(f"│ {row:60} │" for row in rows) + "\n" + MESSAGE


WRAPPERS = {
    "ranks by line": "\n".join(
        chain(*zip_longest(prefixed("[rank1]: ", OTHER_RANK), prefixed("[rank0]: "), fillvalue=""))
    ),
    "ray, with colours": "\n".join(prefixed("\x1b[36m(Worker pid=81, ip=10.0.0.2)\x1b[0m ")),
    "colours that lost their escape": LOG.replace("4.00", "[1;36m4.00[0m"),
    "quoted and wrapped": "\n".join(prefixed("&gt;&gt; ", LOG.replace(MESSAGE, textwrap.fill(MESSAGE, 31)))),
    "stamped and wrapped": "\n".join(
        prefixed("2031-01-02T03:04:05.678Z ", LOG.replace(MESSAGE, textwrap.fill(MESSAGE, 23)))
    ),
    **{
        f"wrapped behind {prefix}": "\n".join(prefixed(prefix, LOG.replace(MESSAGE, textwrap.fill(MESSAGE, 23))))
        for prefix in (
            "Jan  2 03:04:05 gpu1 python[42]: ",
            "2031-01-02T03:04:05.678Z stderr F ",
            "tests\tRun pytest\t2031-01-02T03:04:05.678Z ",
            "12.5s 57 ",
            "[pod/train-0/main] ",
            "[Driver] ",
        )
    },
    "docker's file": "\n".join(
        json.dumps({"log": line + "\n", "stream": "stderr", "time": "2031-01-02T03:04:05Z"})
        for line in boxed(60).splitlines()
    ),
    "json in json": json.dumps(json.dumps(LOG)),
    "paragraphs": "".join(f"<p>{line}</p>" for line in textwrap.wrap(LOG, 60, break_long_words=False)),
    "markdown's escapes": LOG.replace("_", "\\_"),
    "broken by a terminal": "\n".join(
        line[at : at + 30] for line in LOG.splitlines() for at in range(0, len(line), 30)
    ),
    "glog": "\n".join(prefixed("E0102 03:04:05.678901 4242 agent.py:88] ")),
    "a bar in front": LOG.replace("torch.Out", "\r 50%|#####     | 5/10 [00:05<00:05,  1.0it/s]torch.Out"),
    "in a line of json": json.dumps({"level": "error", "text": LOG.replace("Traceback", "\x1b[31mTraceback")}),
    "unbreakable spaces": LOG.replace(" ", "\xa0"),
    "html": html.escape(LOG).replace("\n", "<br>"),
    "all on one line": " ".join(LOG.split()),
    "the message first": MESSAGE + "\n" + LOG.removesuffix(MESSAGE),
    "windows": LOG.replace(SITE, r"C:\new\env").replace("/", "\\").replace("\n", "\r\n"),
    "ipython": f"File [{SITE}/loss_utils.py:26](https://x.io), in fixed_cross_entropy(x)\n---> 26 y = f(x)\n{MESSAGE}",
    "colab": f"3 frames\n{SITE}/loss_utils.py in fixed_cross_entropy(x)\n     25 pass\n---> 26 y = f(x)\n\n{MESSAGE}",
    "rich": boxed(100),
    "rich, narrow": boxed(44),
    "rich, split in the number": drawn(f"{SITE}/loss_utils.py:1", "23 in fixed_cross_entropy", "", "❱ 123 │ y = f(x)"),
    "rich, split in the name": drawn(f"{SITE}/a.py:123 in fixed_cross_en", "tropy", "", "❱ 123 │ y = f(x)"),
    "notebook": notebook({"output_type": "error", "traceback": LOG.splitlines()}),
    "notebook stream": notebook({"output_type": "stream", "text": LOG.splitlines(keepends=True)}),
}
ENCODED = {
    "utf-16": LOG.encode("utf-16"),
    "utf-16 with no mark": LOG.encode("utf-16-be"),
    "latin-1": ("Époque 1\n" + LOG.replace(" GiB", "\xa0GiB")).encode("latin-1"),
    "gzip": gzip.compress(LOG.encode("utf-16")),
    "gzip, cut off": gzip.compress((LOG + "\n" + "".join(map(str, range(9000)))).encode())[:-500],
    "bzip2": bz2.compress(LOG.encode()),
    "xz": lzma.compress(LOG.encode()),
    "a stray byte": b"step 1\n" * 20_000 + b"\xff\xc3\n" + LOG.encode(),
    "a notebook in utf-16": WRAPPERS["notebook"].encode("utf-16"),
}


def essentials(diagnosis):
    sizes = diagnosis.requested_bytes, diagnosis.capacity_bytes, diagnosis.reserved_bytes, diagnosis.free_bytes
    return diagnosis.phase, diagnosis.cause, *sizes


EXPECTED = "loss", "logits", 4 * GIB, 24 * GIB, 21 * GIB + 256 * MIB, 2 * GIB


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers(name):
    diagnosis = memfit.explain(WRAPPERS[name])
    assert (essentials(diagnosis), diagnosis.settings) == (EXPECTED, {})


@pytest.mark.parametrize("name", ENCODED)
def test_encodings(name, tmp_path):
    (tmp_path / "log").write_bytes(ENCODED[name])
    assert essentials(memfit.explain(tmp_path / "log")) == EXPECTED


def test_a_log_in_another_encoding_is_never_misread_in_silence(run, tmp_path):
    (log := tmp_path / "log").write_text(WRAPPERS["rich, narrow"], "utf-16")
    assert "--encoding utf-16" in "".join(run("explain", log, "--json")[1:])
    diagnosis = memfit.explain(log, encoding="utf-16")
    assert (essentials(diagnosis), diagnosis.notes) == (EXPECTED, ())


@pytest.mark.parametrize(
    ("written", "flags", "words"),
    [
        ("cp500", [], "is not utf-8 text"),
        ("utf-8", ["--encoding", "utf-16"], "is not utf-16 text"),
        ("utf-8", ["--encoding", "utf-99"], "not a text encoding"),
        ("utf-8", ["--encoding", "hex"], "not a text encoding"),
    ],
)
def test_a_log_that_cannot_be_decoded_names_the_flag(run, tmp_path, written, flags, words):
    (tmp_path / "log").write_text(LOG, written)
    status, _, err = run("explain", tmp_path / "log", *flags)
    assert status == 2 and words in err and "--encoding" in err


@seeded
@given(st.integers(5, 120), st.integers(-len(LOG), 0))
def test_the_message_may_break_anywhere_and_lie_across_two_pieces(width, offset):
    broken = "\n".join(MESSAGE[start : start + width] for start in range(0, len(MESSAGE), width))
    diagnosis = memfit.explain(" " * (PIECE_SIZE + offset) + "\n" + LOG.replace(MESSAGE, broken))
    assert essentials(diagnosis)[2:] == EXPECTED[2:]


def test_a_log_that_is_cut_anywhere_gives_no_wrong_figure():
    for end in range(LOG.index(" Tried"), len(LOG)):
        figures = essentials(memfit.explain(LOG[:end]))[2:]
        assert all(found in (None, true) for found, true in zip(figures, EXPECTED[2:], strict=True)), LOG[:end]


@seeded
@given(st.lists(st.text(max_size=9) | st.sampled_from([*"\n".join(WRAPPERS.values()).split(" "), MESSAGE, "9" * 5000])))
def test_any_text_is_explained_or_refused(words):
    try:
        diagnosis = memfit.explain("log " + " ".join(words))
    except memfit.InputError as error:
        assert "no memory error" in str(error) or "no file" in str(error)
    else:
        assert diagnosis.cause == diagnosis.candidates[0]


@pytest.mark.parametrize(
    "unit", [" ", "9", "[", "> ", "\x1b[", "a.py", "│ a\n", "&#", "step 1 mem ", "/attn", "x(", "\\n"]
)
def test_long_repetitions_do_not_hang(unit):
    run = unit * (60_000 // len(unit))
    assert memfit.explain(f'{run}\nFile "{run[:900]}.py", line 1, in f\n{run}{MESSAGE}{run}').requested_bytes == 4 * GIB


def test_a_long_log_is_not_held():
    piece = "step 1, max memory allocated 3.2 GiB\n" * (PIECE_SIZE // 40)
    tracemalloc.start()
    incident = read_log(chain((text + " " for text in repeat(piece, 500)), [LOG]))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert incident.figures.requested == 4 * GIB
    assert peak_bytes < 500 * PIECE_SIZE / 4


def test_standard_input_gives_json_and_torch_is_never_imported():
    code = "import sys; from memfit.cli.main import main; main(['explain', '-', '--json'])"
    code += "; assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], input=ENCODED["gzip"], capture_output=True, check=True)
    result = json.loads(done.stdout)
    assert (result["format"], result["cause"], result["allocated_bytes"]) == (1, "logits", 21 * GIB)


def test_a_logs_codes_and_markup_stay_text(run, tmp_path):
    (tmp_path / "log").write_text(f'File "/a/[bold]b\x1b]0;title\x07\x9b2J.py", line 1, in f\n{MESSAGE}', "utf-8")
    status, out, _ = run("explain", tmp_path / "log")
    assert status == 0 and "[bold]b" in out and not {"\x1b", "\x9b", "\x07"} & set(out)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "no memory error"), (b"PK\x03\x04", "zip archive"), (None, "no file"), (b"\x1f\x8b\x08", "no memory")],
)
def test_bad_files_exit_2(run, tmp_path, content, words):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    status, out, err = run("explain", tmp_path / "log", "--json")
    assert (status, out) == (2, "") and words in err


def test_a_token_in_a_log_or_an_error_reaches_no_report(run, tmp_path):
    token = "hf_" + "aB3" * 12
    (tmp_path / "train.log").write_text(traceback(f"train.py main model = load(name, token='{token}')") + MESSAGE)
    status, out, _ = run("explain", tmp_path / "train.log", "--json", "--html", tmp_path / "page.html")
    assert status == 0 and json.loads(out)["requested_bytes"] == 4 * GIB
    assert token not in out + (tmp_path / "page.html").read_text()
    status, _, err = run("explain", f"https://me:{token}@example.com/train.log")
    assert status == 2 and token not in err and "***" in err
