import shlex

import pytest

from memfit.cli.main import commands

COMMANDS = {command.name + " --" * command.takes_script: command for command in commands()}


@pytest.mark.parametrize("form", COMMANDS)
def test_help_has_every_argument_and_whole_examples(run, form):
    name, *ending = form.split()
    status, out, _ = run(name, "--help", *ending)
    assert status == 0 and out.startswith(f"usage: memfit {name} ") and "--debug" in out
    for argument in COMMANDS[form].arguments:
        assert f"{argument.usage} {argument.meaning}" in " ".join(out.split())
    assert all(f"  {example}" in out.splitlines() for _, example in COMMANDS[form].paragraphs if example)


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_the_parser_takes_every_argument_that_help_lists(command):
    actions = [argument.action for argument in command.arguments]
    words = [word for action in actions for word in (*action.option_strings[:1], *["x"] * bool(action.metavar))]
    assert command.read(words).keys() == {action.dest for action in actions}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--device t4 gpt2 --grad_accum=2", {"model": "gpt2", "device": "t4", "grad_accum": "2"}),
        ("gpt2 --set a_b=1 --set c=2", {"model": "gpt2", "set": ["a_b=1", "c=2"]}),
        ("gpt2 --lr -1e-4 --margin -5%", {"model": "gpt2", "lr": "-1e-4", "margin": "-5%"}),
        ("gpt2 --prefix '-- say: ' -o -", {"model": "gpt2", "prefix": "-- say: ", "output": "-"}),
        ("--checkpointing -- -odd_name", {"model": "-odd_name", "checkpointing": True}),
    ],
)
def test_only_what_was_typed_is_passed_on(words, expected):
    assert {name: value for name, value in COMMANDS["train"].read(shlex.split(words)).items() if value} == expected


def test_help_is_also_a_command(run):
    assert run("help", "merge") == run("merge", "-h") != run("help") == run() == run("help", "help")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan --device t4", "memfit plan needs MODEL."),
        ("estimate gpt2 --device", "--device needs a value"),
        ("estimate gpt2 --device --json", "--device needs a value"),
        ("estimate gpt2 --batch 1 2", "'2' is a word too many"),
        ("estimate gpt2 -x", "has no flag -x"),
        ("estimate gpt2 --dev t4", "has no flag --dev. Nearest: --device"),
        ("estimate gpt2 --gradient_checkpointing", "Use --checkpointing."),
        ("plan gpt2 -o", "--output needs a value"),
        ("plan gpt2 API_KEY=hunter2", "'API_KEY=***' is a word too many"),
        ("devices --json=1", "--json takes no value"),
        ("completion csh", "Choose from: bash, zsh, fish"),
    ],
)
def test_a_malformed_line_gets_one_plain_error(run, words, message):
    status, out, err = run(*words.split())
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and message in err and err.count("\n") == 1
