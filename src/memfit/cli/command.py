"""A command is an argparse parser. Parsing, `--help`, shell completion and the reference all read that one object.

Most flags come from the fields of dataclasses such as `Job`. Every value is passed on as the text that was typed, under
the name of the Python keyword, so the command and the Python function accept and refuse the same things.
"""

import argparse
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

from memfit.core.errors import InputError, suggest
from memfit.core.options import ASSIGNMENTS, flag_name
from memfit.core.secrets import Secrets
from memfit.reports.view import Block, Code, Table

MODEL_HELP = "A Hugging Face Hub id, a folder with a config.json, or a preset."
REAL_DEVICE_HELP = "cpu, cuda, cuda:N (ROCm too), mps, xpu or xla. When absent, a GPU if there is one."
_COMMON = {
    "--plan": ("FILE", "A saved plan, in place of MODEL and the job's flags. Other flags override its fields."),
    "--memory": ("SIZE", "The device's memory, such as 24GiB. For a GPU that is not listed, or to set another limit."),
    "--host-memory": ("SIZE", "The machine's RAM, which the job must then fit too."),
    "--margin": ("SIZE|P%", "The headroom that the verdict `fits` needs. When absent, 5%, plus what findings add."),
    "--json": ("", "Write one JSON object to stdout, and nothing else."),
    "--html": ("FILE", "Also write the report as a self-contained HTML page, with charts."),
}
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
    "--global-batch": "--batch and --grad-accum, or `memfit plan`",
    **dict.fromkeys(("--gpus", "--num-gpus", "--num-processes", "--nproc-per-node"), "--devices"),
    "--ddp": "--parallel ddp",
    "--fsdp": "--parallel fsdp",
    **dict.fromkeys(("--deepspeed", "--zero", "--zero-stage"), "--parallel zero1, zero2 or zero3"),
    **dict.fromkeys(("--tp", "--tp-size"), "--tensor-parallel"),
    **dict.fromkeys(("--cp", "--cp-size", "--sequence-parallel"), "--context-parallel"),
    **dict.fromkeys(("--ep", "--ep-size"), "--expert-parallel"),
    **dict.fromkeys(("--max-length", "--sequence-length", "--max-seq-length"), "--seq"),
    "--per-device-train-batch-size": "--batch",
    "--gradient-accumulation-steps": "--grad-accum",
    "--gradient-checkpointing": "--checkpointing",
}


class Argument(NamedTuple):
    """What help says of one of a parser's actions."""

    action: argparse.Action
    usage: str
    meaning: str
    choices: list[str]
    group: str
    """The dataclass that it comes from, in the singular: Job, Link. Empty for a command's own."""


class Command(argparse.ArgumentParser):
    """`run` takes the arguments as keywords, and returns the exit status.

    A command that `takes_script` also gets the words after `--`, as `script`.
    """

    def __init__(self, name: str, run: Callable[..., int], summary: str, takes_script: bool = False) -> None:
        super().__init__(f"memfit {name}", add_help=False, allow_abbrev=False, exit_on_error=False)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # As in Python 3.14: -1e-4 and -5% are values.
        self.name, self.run, self.summary, self.takes_script = name, run, summary, takes_script
        self.paragraphs: list[tuple[str, str]] = []
        self.arguments: list[Argument] = []
        self.add("-h --help", "", "Show the command's flags.", default=argparse.SUPPRESS)  # `main` acts on these two.
        self.add("--debug", "", "Show the traceback of an error.", default=argparse.SUPPRESS)

    def describe(self, words: str, example: str = "") -> None:
        """Add a paragraph to the help, which may end in a line to paste."""
        self.paragraphs.append((words, example))

    def add(self, spellings: str, metavar: str, help: str, group: str = "", **keywords: Any) -> None:
        """A switch has no metavar. Its lowercase words are choices: one of `{a,b}`, any of `a,b`, or `N|all`."""
        keywords |= {"metavar": metavar} if metavar else {"action": "store_true"}
        action = self.add_argument(*spellings.split(), help=help.replace("%", "%%"), **keywords)
        choices = [word for word in re.split(r"[{}\[\],|]", metavar) if word.islower()]
        if len(choices) > 1 and "|" not in metavar and action.option_strings:
            metavar, how_many = ("NAME", "One") if metavar.startswith("{") else ("NAME[,...]", "Any")
            help = f"{how_many} of {', '.join(choices)}. {help}"
        usage = f"{', '.join(action.option_strings)} {metavar}".strip()
        self.arguments.append(Argument(action, usage, help, choices, group))

    def add_common(self, *flags: str) -> None:
        for flag in flags:
            self.add(flag, *_COMMON[flag])

    def add_fields(self, *schemas: type, only: Collection[str] | None = None) -> None:
        """A flag for each option of these dataclasses. One that is not typed is not passed on."""
        for schema in schemas:
            for field in dataclasses.fields(schema):
                if not field.metadata or (only and field.name not in only):
                    continue
                reader, help = field.metadata["reader"], field.metadata["help"]
                has_default = isinstance(field.default, (str, int, float)) and reader.metavar and field.default != ""
                if has_default and not re.search("absent|[Dd]efault", help):
                    help += f" Default: {field.default}."
                action, group = "append" if reader is ASSIGNMENTS else "store", schema.__name__.removesuffix("s")
                self.add(flag_name(field.name), reader.metavar, help, group, action=action, default=argparse.SUPPRESS)

    @property
    def flags(self) -> list[str]:
        return [each.action.option_strings[-1] for each in self.arguments if each.action.option_strings]

    @property
    def synopsis(self) -> str:
        positionals = (each for each in self.arguments if not each.action.option_strings)
        words = [each.usage if each.action.required else f"[{each.usage}]" for each in positionals]
        return " ".join([self.prog, *words, "[flags]", *["-- COMMAND..."] * self.takes_script])

    def groups(self) -> dict[str, list[Argument]]:
        """The command's own come first, with --help and --debug last among them."""
        groups: dict[str, list[Argument]] = {"": []}
        for argument in (*self.arguments[2:], *self.arguments[:2]):
            groups.setdefault(argument.group, []).append(argument)
        return groups

    def help_view(self) -> Iterator[Block]:
        """argparse's own help would wrap the examples, which could then not be pasted."""
        yield Table(f"usage: {self.synopsis}", [""], [[self.summary]])
        for words, example in self.paragraphs:
            yield Code(words, [example]) if example else Table("", [""], [[words]])
        for group, arguments in self.groups().items():
            title = f"{group} flags" if group else "Arguments"
            yield Table(title, ("", ""), [(each.usage, each.meaning) for each in arguments])

    def read(self, words: list[str]) -> dict[str, Any]:
        """The keywords for `run`. A mistake raises an error that says what to type instead."""
        end = words.index("--") if "--" in words else len(words)
        try:
            typed, extra = self.parse_known_args([*map(self._known_spelling, words[:end]), *words[end:]])
        except argparse.ArgumentError as error:
            raise InputError(self._mistake(error)) from None
        for word in Secrets(extra).words:
            advice = "A list takes commas, and a value with spaces takes quotes."
            raise InputError(f"{word!r} is a word too many. {advice} Usage: {self.synopsis}")
        return vars(typed)

    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)

    def _known_spelling(self, word: str) -> str:
        """Underscores serve as well as hyphens."""
        typed, equals, value = word.partition("=")
        if not re.fullmatch(r"--\S+|-[A-Za-z][\w-]*", typed):
            return word
        flag = typed.replace("_", "-")
        if any(flag in each.action.option_strings for each in self.arguments):
            return flag + equals + value
        if flag == "--model" and any(each.action.dest == "model" for each in self.arguments):
            raise InputError(f"{self.prog} has no flag --model. Give the model first, as in: {self.prog} gpt2")
        ours = _TRAINER_SPELLINGS.get(flag)
        advice = (
            f"Use {ours}." if ours and ours.split()[0] in self.flags else suggest(f"--{flag.strip('-')}", self.flags)
        )
        raise InputError(f"{self.prog} has no flag {typed}. {advice}")

    def _mistake(self, error: argparse.ArgumentError) -> str:
        """With the flags known, only a value can be missing or unwanted."""
        for argument in self.arguments:
            action = argument.action
            if action.option_strings and error.argument_name == "/".join(action.option_strings):
                flag = action.option_strings[-1]
                if action.nargs == 0:
                    return f"{flag} takes no value. Give it alone, or leave it out."
                return f"{flag} needs a value, as in {flag} {action.metavar}."
        missing = (f"needs {each.usage}. {each.meaning}" for each in self.arguments if each.action.required)
        return f"{self.prog} {next(missing, error.message)} Usage: {self.synopsis}"
