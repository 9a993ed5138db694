import io
import os
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console
from terminals import ESCAPES, shown

from memfit.cli import output
from memfit.cli.main import commands
from memfit.core.catalogue import devices
from memfit.core.units import format_bytes
from memfit.reports import terminal
from memfit.reports.view import Code, Headline, Notes, Share, Status, Table

MEMFIT = sys.executable, "-m", "memfit"
FIGURE = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?: [KMGT]iB| B\b| m?s\b|%)")
COLOUR = re.compile(r"\x1b\[(?:\d+;)*[349]\d[;m]")
LOG = "RuntimeError: CUDA out of memory. Tried to allocate 3.07 GiB (GPU 0; 14.56 GiB total capacity; 13.00 GiB already allocated; 1.20 GiB free; 13.20 GiB reserved in total by PyTorch)"  # noqa: E501


def rendered(blocks, columns):
    console = Console(file=io.StringIO(), width=columns, height=25, force_terminal=True, _environ={})
    terminal.show(blocks, console)
    return ESCAPES.sub("", console.file.getvalue())


def assert_fits_and_loses_nothing(blocks, *widths):
    figures = sorted(FIGURE.findall(rendered(blocks, 110)))
    for columns in widths:
        narrow = rendered(blocks, columns)
        assert sorted(FIGURE.findall(narrow)) == figures
        assert_fits(blocks, narrow, columns)
    return narrow


def assert_fits(blocks, narrow, columns):
    """Only a line to paste, or a word that has a line to itself, may be wider than the terminal."""
    pasted = [f"  {line}".rstrip() for block in blocks if isinstance(block, Code) for line in block.lines]
    assert set(pasted) <= set(narrow.splitlines())
    for line in narrow.splitlines():
        is_one_word = len(re.sub("`.*`", "command", line).removeprefix("  - ").removeprefix("- ").split()) == 1
        assert cell_len(line) <= columns or line in pasted or is_one_word, line
        assert line == line.rstrip() and "…" not in line


@pytest.fixture
def blocks_of(run, monkeypatch):
    def blocks_of(*words):
        blocks = []
        monkeypatch.setattr(output, "show", blocks.extend)
        status, _, err = run(*words)
        assert status in (0, 1) and blocks, err
        return blocks

    return blocks_of


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 2**42).map(format_bytes), min_size=1, max_size=8), st.integers(30, 110))
def test_no_width_cuts_a_figure(figures, columns):
    row = (
        Status("does-not-fit"),
        "模型.layers.*.self_attn_layer_norm",
        *figures,
        Share(0.5),
        f"with {figures[0]} more",
    )
    headings = ("verdict", "module", *["size>"] * len(figures), "", "")
    sentence = " and ".join(figures)
    blocks = [Headline("fits", sentence, (sentence,)), Table("Peaks", headings, (row, row)), Notes("", (sentence,))]
    text = assert_fits_and_loses_nothing(blocks, columns)
    assert len(FIGURE.findall(text)) == 5 * len(figures) + 2 and text.count("does not fit") == 2


def test_bars_shrink_in_proportion_and_before_names_wrap():
    name = "model.layers.*.self_attn_layer_norm"
    table = Table("", ("", ">", ""), ((name, "2.00 GiB", Share(1)), ("rest", "1.00 GiB", Share(0.5))))
    text = rendered([table], len(name) + 22)
    assert name in text and [line.count("■") for line in text.splitlines()] == [10, 5]


def test_a_table_that_cannot_fit_names_each_figure():
    table = Table(
        "", ("batch>", "allocated>", "reserved>", "headroom>"), (("8", "10.00 GiB", "11.00 GiB", "-1.00 GiB"),)
    )
    assert rendered([table], 32) == "batch: 8  allocated: 10.00 GiB\n  reserved: 11.00 GiB\n  headroom: -1.00 GiB\n"


def test_commands_and_paths_in_prose_are_never_broken():
    command, path = "`memfit merge runs/first/out --output DIR --overwrite`", "/data/" + "long/" * 20
    text = rendered([Notes("", (f"Then {command} folds them into {path} for you.",))], 40)
    assert command in text and path in text


def test_a_flag_keeps_its_value():
    flags = "--batch 8 --attention efficient --checkpointing --loss chunked"
    for columns in range(30, 70):
        text = rendered([Table("", (">", "recipe"), (("1", flags),)), Notes("", (flags,))], columns)
        assert text.count("--attention efficient") == text.count("--loss chunked") == 2


def test_light_commands_and_all_help_fit(blocks_of, tmp_path):
    (tmp_path / "log").write_text(LOG)
    lines = [["--help"], ["devices", "--sources"], ["models"], ["explain", tmp_path / "log"]]
    blocks = [block for words in lines for block in blocks_of(*words)]
    for block in (block for command in commands() for block in command.help_view()):
        blocks += [block] * (block not in blocks)  # Most tables of flags are shared.
    assert_fits_and_loses_nothing(blocks, 40, 60, 80)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "estimate --device t4 --batch 64",
        "estimate --memory 4GB --batch 1,4096",
        "estimate --device t4 --devices 2 --parallel pipeline --grad-accum 2",
        "plan --device t4,p100 --global-batch 8",
        "measure --device cpu --batch 1,2",
        "train --from-scratch --tokenizer bytes --data {0}/text --eval-share 0.1 --output {0}/out --steps 2",
    ],
)
def test_reports_fit(blocks_of, model_folder, tmp_path, words):
    (tmp_path / "text").write_text("Memory is the residue of thought.\n" * 400)
    name, *flags = words.format(tmp_path).split()
    blocks = blocks_of(name, model_folder(), "--seq", "64", *flags)
    assert FIGURE.search(rendered(blocks, 110))
    assert_fits_and_loses_nothing(blocks, 40, 60, 80)


@pytest.mark.parametrize("variables", [{}, {"TERM": "dumb"}])
def test_a_real_terminals_width_is_used(variables):
    status, text = shown([*MEMFIT, "devices"], 40, **variables)
    assert status == 0 and max(map(len, ESCAPES.sub("", text).splitlines())) <= 40
    assert all(format_bytes(device.memory_bytes) in text for device in devices())
    assert ("\x1b" in text) == (not variables)


def test_no_color_removes_colour():
    assert COLOUR.search(shown([*MEMFIT, "plan"])[1])
    for words in (["plan"], ["plan", "--help"]):
        text = shown([*MEMFIT, *words], NO_COLOR="1")[1]
        assert "MODEL" in text and not COLOUR.search(text)


def test_a_pipe_from_a_terminal_gets_plain_text():
    text = shown(["sh", "-c", '"$@" | cat', "sh", *MEMFIT, "plan", "--help"], 40)[1]
    assert "\x1b" not in text and re.search(r"(?m)^  memfit plan led-large .* -o plan.json$", text)


@pytest.mark.parametrize("words", [["devices"], ["devices", "--json"], ["--version"], ["plan"]], ids=" ".join)
def test_a_closed_pipe_is_quiet_and_is_not_a_verdict(words):
    reading, writing = os.pipe()
    os.close(reading)
    stderr = writing if words == ["plan"] else subprocess.PIPE
    result = subprocess.run([*MEMFIT, *words], stdout=writing, stderr=stderr)
    os.close(writing)
    assert result.returncode == output.FAILED and not result.stderr
