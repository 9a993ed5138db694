"""`python -m memfit.cli.reference` prints docs/reference.md, from the commands' parsers and the public API."""

import ast
import dataclasses
import inspect
import re
import types
import typing
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import memfit
from memfit.cli import output
from memfit.cli.command import Argument
from memfit.cli.main import commands
from memfit.core.allocator_settings import SETTINGS_VARIABLES

_OPENING = """\
# Reference

`make reference` writes this page from the source, so edit the help or the docstring and not the page. It has the
[commands](#commands), [shared flags](#shared-flags), [exit status](#exit-status),
[environment variables](#environment-variables), and Python's [functions](#python-functions),
[classes](#python-classes) and [errors](#python-errors). `memfit --version` prints the version."""
_STATUSES = {
    output.DONE: "Done. Of a list of sizes, at least one fits.",
    output.NOTHING_FITS: "Nothing fits: no size, recipe or fix. `train` gives it for a job that it will not start.",
    output.FAILED: "Bad input, a failure, or a closed output pipe.",
    output.NOT_SURE: "The best verdict is `tight` or `unknown`. `train` starts a tight job, but no unknown one.",
    output.INTERRUPTED: "Interrupted. `train` gives it whenever it stops before its last step.",
}
_VARIABLES = {
    "MEMFIT_CACHE": "The folder for calibrations and tokenized data. When unset, `memfit` in `XDG_CACHE_HOME`.",
    "MEMFIT_LANDLOCK_VERSION": "memfit sets it for its own workers. Do not set it.",
    "XDG_CACHE_HOME": "When unset, `~/.cache`.",
    "HF_HOME HF_TOKEN HF_HUB_OFFLINE": "Read by the Hugging Face Hub client, as are its other variables.",
    " ".join(SETTINGS_VARIABLES): "The allocator's settings, for a script and for `train`; the first that is set "
    "counts. For a model, `estimate`, `plan` and `measure` take them only from --alloc-conf.",
    "CUDA_VISIBLE_DEVICES": "The real GPUs to run on. In a script's own command, how many simulated ones it sees.",
    "RANK WORLD_SIZE MASTER_ADDR MASTER_PORT LOCAL_RANK LOCAL_WORLD_SIZE": "Set by a launcher such as torchrun. "
    "With the first three, `train` is one of its ranks and starts no others.",
    "OMP_NUM_THREADS": "Threads per process. When unset, ranks share the cores. A CPU's calibration is for one number.",
    "GLIBC_TUNABLES MALLOC_*": "If one is set, training on the CPU does not tune glibc's malloc.",
    "PJRT_DEVICE": "The runtime behind --device xla: `TPU`, or `CPU`.",
    "NO_COLOR TERM COLUMNS": "Colour, escape codes and the width of reports.",
}
_MARKUP = re.compile(r"[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])")  # An underscore inside a word means nothing.
_BAR = r"\|"  # A plain one ends a cell, even in code.


def reference() -> str:
    sections = [_OPENING, *_commands(), "## Exit status"]
    sections.append(table(("status", "meaning"), ((str(status), text) for status, text in _STATUSES.items())))
    variables = ((_code(*names.split()), text) for names, text in _VARIABLES.items())
    sections += ["## Environment variables", table(("variable", "meaning"), variables), *_python()]
    return "\n\n".join(sections) + "\n"


def _commands() -> Iterator[str]:
    """A flag that several commands take alike is described once, and they name it."""
    known = commands()
    uses = Counter((each.usage, each.meaning) for command in known for each in command.arguments)
    shared: dict[str, dict[str, Argument]] = defaultdict(dict)
    for argument in (each for command in known for group in command.groups().values() for each in group):
        is_common = uses[argument.usage, argument.meaning] > 2 and argument.action.dest not in ("model", "device")
        if argument.group or is_common:
            shared[argument.group][argument.usage] = argument
    yield "## Commands"
    for command in known:
        yield f"### memfit {command.name}" + ", for a script" * command.takes_script
        paragraphs = (f"{words}: {_code(example)}." if example else words for words, example in command.paragraphs)
        yield prose(f"{_code(command.synopsis)}. {command.summary} {' '.join(paragraphs)}")
        if own := [each for each in command.arguments if each.usage not in shared[each.group]]:
            yield _arguments(own)
        also = []
        for group, arguments in command.groups().items():
            title = f"{group or 'common'} flags".lower()
            names = _code(*(each.usage.removeprefix("-h, ").split()[0] for each in arguments if each not in own))
            part = "" if len(arguments) == len(shared[group]) and group else f" {names}"
            also.append(f"the [{title}](#{title.replace(' ', '-')}){part}")
        yield f"It {'also ' * bool(own)}takes {'; '.join(also)}."
    yield "## Shared flags"
    for group, by_usage in shared.items():
        yield from (f"### {group or 'Common'} flags", _arguments(by_usage.values()))


def _arguments(arguments: Iterable[Argument]) -> str:
    return table(("argument", "meaning"), ((_code(each.usage), each.meaning) for each in arguments))


def _python() -> Iterator[str]:
    public = {name: getattr(memfit, name) for name in memfit.__all__}
    functions = {name: value for name, value in public.items() if not inspect.isclass(value)}
    errors = {name: cls for name, cls in public.items() if name not in functions and issubclass(cls, Exception)}
    yield "## Python functions"
    yield "`**options` are the command's other flags, with underscores: `--grad-accum 4` is `grad_accum=4`."
    rows = [(_code(f"memfit.{name}"), _summary(each), _code(_signature(each))) for name, each in functions.items()]
    yield from (table(("function", "what it does", "signature"), rows), "## Python classes")
    for name in (name for name in public if name not in functions | errors):
        yield from (f"### memfit.{name}", *_class(public[name]))
    rows = [(_code(f"memfit.{n}"), _code(*(b.__name__ for b in e.__bases__)), _summary(e)) for n, e in errors.items()]
    yield from ("## Python errors", table(("class", "is a", "meaning"), rows))


def _class(cls: Any) -> Iterator[str]:
    """Its docstrings are read from the source: Python keeps none for a field, and makes one up for a dataclass."""
    node: Any = ast.parse(inspect.getsource(cls)).body[0]
    about, group = prose(_summary(node)), node.name.lower()
    if not dataclasses.is_dataclass(cls):
        yield f"{about} It takes {_code(_signature(cls.__init__).removesuffix(' -> None'))}."
        return
    fields = {field.name: field for field in dataclasses.fields(cls) if not field.metadata}
    if len(fields) < len(dataclasses.fields(cls)):
        about += f" It has a field for each of the [{group} flags](#{group}-flags), and these:"
    names = defaultdict(list)  # Members of one type that need no explanation share a row.
    for member, following in pairwise([*node.body, ast.Pass()]):
        if isinstance(member, ast.AnnAssign) and (field := fields.get(ast.unparse(member.target))):
            names[_spell(field.type), _summary(ast.Module([following], []))].append(field.name)
        elif isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            value = getattr(cls, member.name)
            function = value if callable(value) else getattr(value, "fget", None) or value.func
            parameters, _, kind = _signature(function).rpartition(" -> ")
            names[kind, _summary(member)].append(member.name + parameters * callable(value))
    rows = ((_code(*each), _code(kind), meaning) for (kind, meaning), each in names.items())
    yield from filter(None, (about.strip(), table(("member", "type", "meaning"), rows)))


def _summary(documented: Any) -> str:
    text = ast.get_docstring(documented) if isinstance(documented, ast.AST) else inspect.getdoc(documented)  # type: ignore[arg-type]
    return (text or "").partition("\n\n")[0]


class _Spelled(str):
    """A signature prints the `repr` of each annotation."""

    __repr__ = str.__str__


def _signature(function: Any) -> str:
    signature = inspect.signature(function)
    kept = (each for each in signature.parameters.values() if each.name != "self")
    parameters = [each.replace(annotation=_Spelled(_spell(each.annotation))) for each in kept]
    return f"{inspect.Signature(parameters)} -> {_spell(signature.return_annotation)}"


def _spell(annotation: Any) -> str:
    """Without modules, and alike in every release of Python, which `repr` is not."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_spell, arguments))
    if origin is typing.Literal:
        return " | ".join(map(repr, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(_spell, arguments))}]"
    if isinstance(annotation, typing.ForwardRef):
        return annotation.__forward_arg__
    return {types.NoneType: "None", ...: "..."}.get(annotation) or getattr(annotation, "__name__", str(annotation))


def prose(text: str) -> str:
    """As Markdown. Text between backticks is code, and nothing else is markup."""
    parts = re.split(r"(`[^`]+`)", " ".join(text.split()))
    escaped = "".join(part if index % 2 else _MARKUP.sub(r"\\\g<0>", part) for index, part in enumerate(parts))
    return re.sub(r"^(\d*)(#|[-+.)](?= ))", r"\1\\\2", escaped)  # It would open a heading or a list.


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(prose(cell).replace('|', _BAR) for cell in row)} |" for row in (headings, *rows))
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def _code(*texts: str) -> str:
    return ", ".join(f"`{text}`" for text in texts)


if __name__ == "__main__":
    print(reference(), end="")
