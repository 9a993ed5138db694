"""The columns of a table: the names that data sets use, which column plays which part, and one row's cells by part."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from memfit.core.data import Data
from memfit.core.errors import InputError, suggest
from memfit.data.records import Notes, Record, RowError, UnusableRowError, excerpt


@lru_cache(maxsize=4096)
def key(name: object) -> str:
    """The same for ` Answer start` and `answer_start`. A dot stays, since it leads into a nested object."""
    return re.sub(r"[^\w.]|_", "", unicodedata.normalize("NFKC", str(name)).casefold())


def _keys(names: str) -> tuple[str, ...]:
    return tuple(key(name) for name in names.split())


def _pairs(names: str) -> tuple[tuple[str, str], ...]:
    return tuple((key(first), key(second)) for first, second in (pair.split("/") for pair in names.split()))


# In each of these the first name wins over the rest, and any two of the rest are ambiguous.
TEXT = _keys(
    "text texts sentence content document article review review_text body comment comment_text tweet message sms "
    "utterance phrase passage paragraph story code"
)
LABEL = _keys(
    "label labels gold_label class category target sentiment polarity intent topic emotion is_duplicate quality "
    "rating stars score fine_label coarse_label"
)
MESSAGES = _keys("messages conversations conversation chat dialog dialogue turns")
IMAGE = _keys("image img file_name image_path path file picture photo")
QUESTION = _keys("question query")
CONTEXT = _keys("context passage paragraph document story")
ANSWERS = _keys("answers answer answer_text answers.text")
ANSWER_START = _keys("answer_start answer_starts answers.answer_start start")
SYSTEM = _keys("system system_prompt")

TEXT_PAIRS = _pairs(
    "sentence1/sentence2 premise/hypothesis question1/question2 question/sentence question/passage text1/text2 "
    "text_a/text_b sentence_a/sentence_b text/text_pair text/pair #1_string/#2_string query/passage"
)
SOURCES_AND_TARGETS = _pairs(
    "prompt/completion prompt/response prompt/answer prompt/output instruction/output instruction/response "
    "instruction/answer instruction/completion question/answer question/response query/response query/answer "
    "problem/solution user/assistant source/target src/tgt src/trg source_text/target_text input/output input/target "
    "inputs/targets input_text/target_text input_text/output_text"
)
# To a language model these are documents, unless flags say otherwise or there is no plain text column.
DOCUMENTS_AND_SUMMARIES = _pairs(
    "article/summary article/highlights article/abstract document/summary text/summary dialogue/summary "
    "report/summary content/summary source/summary text/target source/translation text/translation"
)
ROW_NUMBERS = ("", *_keys("id idx index row uid guid unnamed:0 __index_level_0__"))
KNOWN = frozenset(
    {*TEXT, *LABEL, *MESSAGES, *IMAGE, *QUESTION, *CONTEXT, *ANSWERS, *ANSWER_START, *SYSTEM, *ROW_NUMBERS[1:]}
    | {name for pair in (*TEXT_PAIRS, *SOURCES_AND_TARGETS, *DOCUMENTS_AND_SUMMARIES) for name in pair}
)

_SAMPLE_ROWS = 100
_DEEPEST = 3
_OPTIONAL_PARTS = ("input", "system", "starts")


class Row(NamedTuple):
    where: str
    cells: dict[str, Any]


class Table(NamedTuple):
    name: str
    rows: Callable[[Notes], Iterator[Row]]
    """Each call starts again from the first."""
    class_names: dict[str, list[str]]
    """For each column of numbered classes that the table has names for."""
    folder: Path = Path()
    """Where the paths in it start."""


class Layout:
    """The kind of record that a table's rows make, and the column that plays each part."""

    def __init__(self, kind: type[Record], **parts: str | None) -> None:
        self.kind, self.parts = kind, {part: column for part, column in parts.items() if column}


class Columns:
    """As seen in a table's first rows. Columns are known by their `key`."""

    def __init__(self, table: Table, options: Data) -> None:
        self.table, self.is_legacy = table, options.legacy_reading
        self.names: dict[str, str] = {}
        self.examples: dict[str, Any] = {}
        """Each column's first value that is not empty."""
        named = table.class_names.items()
        self.class_names = {key(one): tuple(spell(name, self.is_legacy) for name in names) for one, names in named}
        wanted = KNOWN | set(map(key, options.columns))
        for where, cells in islice(table.rows(Notes()), _SAMPLE_ROWS):
            in_row: dict[str, str] = {}
            for name, value in _flatten(cells).items():
                if (first := in_row.setdefault(key(name), name)) != name and key(name) in wanted:
                    raise InputError(f"{where}: the columns {first!r} and {name!r} have one name. Rename one.")
                self.names.setdefault(key(name), name)
                if value is not None and value != "":
                    self.examples.setdefault(key(name), value)
        self.text = self._flagged("--text-column", options.text_column)
        self.pair = self._flagged("--pair-column", options.pair_column)
        self.label = self._flagged("--label-column", options.label_column)
        flagged = [column for column in (self.text, self.pair, self.label) if column]
        if len(set(flagged)) < len(flagged):
            raise InputError(f"{table.name}: two flags name the same column. Its columns are {self.listed()}.")
        self._free = [column for column in self.names if column not in flagged]

    def one_of(self, known: Sequence[str], flag: str, besides: str | None = None) -> str | None:
        found = [column for column in known if column in self._free and column != besides]
        if len(found) > 1 and found[0] != known[0]:
            names = [self.names[column] for column in found]
            choice = f"Choose, as in {flag} {names[0]!r}"
            raise InputError(f"{self.table.name}: it is unclear whether to read {' or '.join(names)}. {choice}.")
        return found[0] if found else None

    def pair_of(self, known: Iterable[tuple[str, str]], one: str | None, other: str | None) -> tuple[str, str] | None:
        """The first known pair that is present and agrees with the columns already chosen."""
        firsts, seconds = ([column] if column else self._free for column in (one, other))
        return next((pair for pair in known if pair[0] in firsts and pair[1] in seconds), None)

    def only_other(self, *taken: str | None) -> str | None:
        others = self.unused(column for column in taken if column)
        return others[0] if len(others) == 1 else None

    def unused(self, used: Iterable[str]) -> list[str]:
        """Leaves out row numbers, and objects whose members are columns themselves."""
        prefixes = tuple(f"{column}." for column in used)
        plain = (one for one in self.names if one not in ROW_NUMBERS and not isinstance(self.examples.get(one), dict))
        return [column for column in plain if not f"{column}.".startswith(prefixes)]

    def listed(self, columns: Iterable[str] | None = None) -> str:
        names = [excerpt(self.names[column], 40) for column in (self.names if columns is None else columns)]
        return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")

    def _flagged(self, flag: str, name: str | None) -> str | None:
        if not name or not self.names:
            return None
        if key(name) in self.names:
            return key(name)
        nested = [column for column in self.names if column.endswith(f".{key(name)}")]
        if len(nested) == 1:
            return nested[0]
        if name.isdigit() and 1 <= int(name) <= len(self.names):
            return list(self.names)[int(name) - 1]
        choices = suggest(name, (str(name)[:40] for name in self.names.values()))
        raise InputError(f"{self.table.name} has no column {name!r}, which {flag} names. {choices}")


class Cells:
    """One row, by column and by the part that each plays."""

    def __init__(self, row: Row, columns: Columns, layout: Layout, notes: Notes) -> None:
        self.where, self.columns, self.layout, self.notes = row.where, columns, layout, notes
        self._row, self.is_legacy, self.all = row, columns.is_legacy, by_key(row)
        self.used = set(layout.parts.values())
        """A reader adds the other columns that it takes something from."""
        self.others = {column: value for column, value in self.all.items() if column not in self.used}
        self.parts = {part: self.all.get(column) for part, column in layout.parts.items()}

    def check(self) -> None:
        """The row must have the columns of the first rows. Of those that they lack, it may add the optional ones."""
        if all(is_missing(value) for one, value in self.all.items() if one not in ROW_NUMBERS or one in self.used):
            raise UnusableRowError("with nothing in any column", advice=None)
        for column in sorted(self.all.keys() - self.columns.names.keys()):
            if column == "input" and self.layout.parts.get("source") == "instruction":
                self.parts.setdefault("input", self.all[column])
            elif column in SYSTEM and self.parts.keys() & {"messages", "source"}:
                self.parts.setdefault("system", self.all[column])
            elif column in KNOWN and not is_missing(self.all[column]):
                what = f"Did not use {column!r} in {{}} row(s), since the first {_SAMPLE_ROWS} lack it"
                self.notes.count(what, self.where)
        for part, column in self.layout.parts.items():
            is_in_null_object = self.all.get(column.partition(".")[0], 0) is None
            if column not in self.all and part not in _OPTIONAL_PARTS and not is_in_null_object:
                needed, found = self.columns.listed([column]), ", ".join(map(repr, islice(self._row.cells, 20)))
                raise RowError(f"the row has no {needed}, only {found}. Add it, or remove the row")

    def text(self, part: str) -> str:
        text = self.as_text(self.parts.get(part), part)
        if not text and part not in _OPTIONAL_PARTS:
            raise UnusableRowError(f"with no {'second text' if part == 'pair' else part}")
        return text

    def as_text(self, value: Any, what: str) -> str:
        if is_missing(value):
            return ""
        if isinstance(value, list | dict):
            raise RowError(f"the {what} should be text, but is {excerpt(value)}. Fix it, or name another column")
        try:
            text = value.decode() if isinstance(value, bytes) else str(value)
            text.encode()
        except UnicodeDecodeError:
            raise RowError(f"the {what} is bytes that are not UTF-8 text") from None
        except UnicodeEncodeError:  # Cutting a JavaScript string can leave half an emoji, which tokenizers refuse.
            self.notes.count("Replaced half a character with U+FFFD in {} text(s)", self.where)
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text


def by_key(row: Row) -> dict[str, Any]:
    return {key(name): value for name, value in _flatten(row.cells).items()}


def _flatten(cells: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    """Adds `translation.en` beside `translation`."""
    flat = dict(cells)
    for name, value in cells.items():
        if isinstance(value, dict) and depth < _DEEPEST:
            flat.update({f"{name}.{inner}": cell for inner, cell in _flatten(value, depth + 1).items()})
    return flat


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def spell(value: Any, is_legacy: bool = False) -> str:
    """The same for 1, 1.0, "+1" and " 1,0 ", and for True and "TRUE". A code such as 010 keeps its zeros."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).replace("\u200b", "").split())
    if number := re.fullmatch(r"([+-]?\d{1,18})(?:\.0*|,00?)?", text.replace("\N{MINUS SIGN}", "-")):
        return number[1] if re.match(r"[+-]?0\d", number[1]) and not is_legacy else str(int(number[1]))
    return text.lower() if text.lower() in ("true", "false") else text


def as_structure(value: Any) -> Any:
    """Parses JSON, or what pandas writes for Python and numpy objects. Anything else comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            # numpy puts a line end and no comma between the objects of an array.
            return _literal(ast.parse(re.sub(r"\}\n +\{", "}, {", value.strip()), mode="eval").body)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "array" and node.args:
        return _literal(node.args[0])
    if isinstance(node, ast.List):
        return [_literal(element) for element in node.elts]
    if isinstance(node, ast.Dict):
        return {_literal(name): _literal(value) for name, value in zip(node.keys, node.values, strict=True)}
    return ast.literal_eval(node or "")
