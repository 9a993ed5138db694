"""One cell as text, as a label, or as the list or object that a CSV holds in writing."""

import ast
import json
import math
import re
import warnings
from typing import Any

from memfit.core.errors import InputError
from memfit.data.reading.notes import Notes, excerpt


class CellError(Exception):
    """A cell is broken. The table adds the file and line."""


class SkippedError(Exception):
    """A row is whole but of no use. The message goes on from "Skipped 3 rows"."""

    def __init__(self, reason: str, advice: str | None = "Mend or remove it") -> None:
        super().__init__(reason)
        self.advice = advice
        """None if nothing is lost: the row is empty, or is marked as not to be learned."""


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, part: str, where: str, notes: Notes) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise CellError(f"the {part} is bytes that are not UTF-8 text") from None
    if isinstance(value, list | dict):
        raise CellError(f"the {part} should be text, but is {excerpt(value)}. Make it a string, or name another column")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:  # Cutting a JavaScript string can leave half an emoji, which tokenizers refuse.
        notes.count("Replaced half a character with U+FFFD in {} text(s)", where)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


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


def located(where: str, error: CellError) -> InputError:
    return InputError(f"{where}: {error}.")
