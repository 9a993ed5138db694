"""Say what is wrong with a command line, and what to type instead."""

from typing import Any

from memfit.cli.arguments import COMMON, arguments_of, flags_of, usage_of
from memfit.cli.commands import COMMANDS, FOR_SCRIPTS
from memfit.core.errors import InputError, suggest
from memfit.core.secrets import Secrets

_TRAINER_SPELLINGS = {
    "--bf16": "--precision amp-bf16",
    "--fp16": "--precision amp-fp16",
    "--dtype": "--precision",
    "--learning-rate": "--lr",
    "--max-steps": "--steps",
    "--num-train-epochs": "--epochs",
    "--output-dir": "--output",
    "--save-steps": "--save-every",
    "--eval-steps": "--eval-every",
    "--gpu": "--device",
    "--gpus": "--devices",
    "--num-gpus": "--devices",
    "--num-processes": "--devices",
    "--nproc-per-node": "--devices",
    "--ddp": "--parallel ddp",
    "--fsdp": "--parallel fsdp",
    "--max-length": "--seq",
    "--per-device-train-batch-size": "--batch",
    "--gradient-accumulation-steps": "--grad-accum",
}


def check_no_script(name: str, words: list[str]) -> None:
    for before, word in zip(["", *words], Secrets(words).words, strict=False):
        if not before.endswith("data") and (word in ("python", "python3", "--steps") or word.endswith(".py")):
            raise InputError(
                f"{word} is for a script, which follows `--`: memfit {name} --device t4 -- python train.py"
            )


def check_no_model(name: str, words: list[str]) -> None:
    job_flags = set(flags_of(COMMANDS[name])) - set(flags_of(FOR_SCRIPTS[name]))
    for flag in filter(job_flags.__contains__, (word.partition("=")[0] for word in words)):
        raise InputError(
            f"A script decides its own job, so {flag} has no meaning for it. Its own flags follow its name."
        )
    if words and not words[0].startswith("-"):
        first = Secrets(words).words[0]
        if "=" in first:
            raise InputError(f"A script's variables follow `--`: memfit {name} --device t4 -- {first} python train.py")
        raise InputError(f"A script loads its own model, so leave out either {first!r} or what follows `--`.")


def check_flags(name: str, command: Any, words: list[str]) -> None:
    """tyro offers a name only for a near miss, and none for another tool's spelling such as --batch-size."""
    valid = [*flags_of(command), *(argument.name for argument in COMMON)]
    for word in words:
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag != "--" and flag.replace("_", "-") not in valid:
            ours = _TRAINER_SPELLINGS.get(flag.replace("_", "-"))
            ours = ours if ours and ours.split()[0] in valid else None
            raise InputError(f"memfit {name} has no flag {flag}. {f'Use {ours}.' if ours else suggest(flag, valid)}")


def why_refused(name: str, command: Any, words: list[str]) -> str:
    """For words that tyro could not read."""
    arguments = arguments_of(command)
    flags = {spelling: argument for argument in arguments for spelling in argument.spellings}
    wanted = [argument for argument in arguments if not argument.spellings]
    usage = f"Usage: {usage_of(name, command, command is FOR_SCRIPTS.get(name))}"
    rest = iter(Secrets(words).words)
    for word in rest:
        spelling, equals, _ = word.partition("=")
        if flag := flags.get(spelling.replace("_", "-")):
            if equals and not flag.metavar:
                return f"{spelling} takes no value. Give it alone, or leave it out."
            if flag.metavar and not equals and next(rest, spelling).partition("=")[0].replace("_", "-") in flags:
                return f"{spelling} needs a value, as in {spelling} {flag.metavar}."
        elif word.startswith("-") and word[1:2].isalpha():
            return f"memfit {name} has no flag {word}. {suggest(f'-{word}', flags_of(command) or ['--help'])}"
        elif wanted:
            wanted.pop(0)
        else:
            return f"{word!r} is a word too many. A list takes commas, and a value with spaces takes quotes. {usage}"
    if wanted and wanted[0].is_required:
        return f"memfit {name} needs {wanted[0].metavar}. {wanted[0].help} {usage}"
    return f"memfit {name} cannot read its arguments. `memfit {name} --help` lists them. {usage}"
