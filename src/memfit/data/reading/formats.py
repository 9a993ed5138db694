"""Which reader a file needs: by its first bytes where they tell, and otherwise by its suffix."""

import re

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.data.reading.arrow_tables import PARQUET_MAGIC, ArrowTable
from memfit.data.reading.columns import flagged_columns
from memfit.data.reading.delimited import DelimitedTable
from memfit.data.reading.dialects import guess_dialect
from memfit.data.reading.files import File, format_suffix
from memfit.data.reading.json_tables import LINE_SUFFIXES, JsonTable, starts_as_json_lines
from memfit.data.reading.parts import Part, Table
from memfit.data.reading.plain_text import PlainText
from memfit.data.reading.tables import TablePart

_DELIMITED = (".csv", ".tsv", ".tab", ".psv")
_JSON = (".json", *LINE_SUFFIXES)
_PARQUET = (".parquet", ".pq", ".parq")
_ARROW = (".arrow", ".feather")
TABLE_SUFFIXES = (*_DELIMITED, *_JSON, *_PARQUET, *_ARROW)

_NOT_READ = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or plain text",
    rb"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or plain text",
    rb"%PDF-": "a PDF. Save its text as a plain text file",
    rb"\{\\rtf": "rich text. Save it as plain text",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it with `zstd -d`",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it, and give the folder",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a single image. Give a folder that holds a folder of images for each class",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
}
_WEB_PAGE = re.compile(
    rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)?<(!doctype\s+html|(html|head|body|error)[\s>])"
)


def open_file(file: File, options: Data, may_hide_a_table: bool = True) -> Part:
    table = _table(file, options, may_hide_a_table)
    return TablePart(table, options, file.path.parent) if table else PlainText(file, options.line_by_line)


def why_not_text(file: File) -> str | None:
    start = file.first_bytes()
    for magic, cause in _NOT_READ.items():
        if re.match(magic, start):
            return cause
    if start.count(0) > max(2, len(start) / 1000) and not re.match(r"(?i)utf.?(16|32)", file.encoding):
        return (
            f"not {file.encoding} text: it has zero bytes. If it is UTF-16, give --encoding utf-16. To train on its "
            "raw bytes, give --tokenizer bytes"
        )
    return None


def refuse_web_page(file: File) -> None:
    if format_suffix(file.path) in (*TABLE_SUFFIXES, ".txt", ".md", ".zip", "") and _WEB_PAGE.match(file.first_bytes()):
        raise InputError(
            f"{file.name} is a web page, so its download probably failed, as at a sign-in page. Download it again. "
            "To train on the page itself, give it the suffix .html."
        )


def _table(file: File, options: Data, may_hide_a_table: bool) -> Table | None:
    start, suffix, flagged = file.first_bytes(), format_suffix(file.path), flagged_columns(options)
    if not start:
        return None
    if start.startswith(PARQUET_MAGIC if suffix in _PARQUET else PARQUET_MAGIC + b"\x15") or suffix in _ARROW:
        return ArrowTable(file, is_parquet=suffix not in _ARROW)
    if not options.legacy_reading:
        refuse_web_page(file)
    if cause := why_not_text(file):
        raise InputError(f"{file.name} is {cause}.")
    if suffix in _PARQUET:
        raise InputError(f"{file.name} does not start as Parquet does. Export it again, or give it its true suffix.")
    if suffix in _JSON:
        return JsonTable(file)
    if suffix not in _DELIMITED and not may_hide_a_table:
        return None
    opening = file.opening().lstrip()
    if (opening.startswith("{") and starts_as_json_lines(opening)) or re.match(r'\[\s*\{\s*"', opening):
        return JsonTable(file)
    if suffix in _DELIMITED:
        return DelimitedTable(file, flagged, options.legacy_reading)
    if "\n" not in opening:
        return None
    # Excel saves "Unicode text" as a table with the suffix .txt.
    dialect = guess_dialect(file, flagged, options.legacy_reading)
    is_table = dialect.regularity > 0.8 and len(dialect.header) > 1 and (dialect.known_names > 1 or bool(flagged))
    return DelimitedTable(file, flagged, options.legacy_reading) if is_table else None
