"""A reader for each kind of corpus. It takes a stream, a name and the text field, and yields each record's text."""

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BufferedReader, TextIOWrapper
from typing import Any

from graft.core.errors import InputError
from graft.core.storage import Location

BLOCK_BYTES = 4 << 20
MAX_DOCUMENT_CHARACTERS = 100_000_000
_TOO_LONG = "is over the limit of 100 million characters"
_FIX_RECORD = "Correct or remove that record."
_ARROW_FILE_START = b"ARROW1\0\0"  # what follows it is an Arrow stream

Reader = Callable[[BufferedReader, Location, str], Iterator[str]]


def read_plain_text(file: BufferedReader, path: Location, text_field: str) -> Iterator[str]:
    yield _whole_text(file, path, "Split it, or convert it to JSONL with a document on each line.")


def read_json(file: BufferedReader, path: Location, text_field: str) -> Iterator[str]:
    """Reads an object from each line, or one array of objects."""
    fix = f'Write one object on each line, such as {{"{text_field}": "..."}}.'
    records = _json_array(file, path, fix) if _is_json_array(file) else _json_lines(file, path, fix)
    for where, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{where} is not a JSON object.", fix)
        yield _field(record, text_field, where)


def read_csv(file: BufferedReader, path: Location, text_field: str, dialect: str = "excel") -> Iterator[str]:
    """Reads a table whose first row names its columns."""
    fix = 'Put a value in "quotes" if it holds a separator or a quote, and double each quote inside it.'
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))
    table = csv.reader(_lines(file, path, fix), dialect, strict=True, skipinitialspace=True)
    rows, file_name = (row for row in table if "".join(row).strip()), str(path)
    try:
        columns = [name.strip() for name in next(rows, [])]
        if len(columns) == 1 and text_field != columns[0] and text_field in re.split("[;,\t]", columns[0]):
            cause = f"{path} has another separator than its name says: {columns[0]!r:.80}."
            raise InputError(cause, "Save a .csv file with commas, and a .tsv file with tabs.")
        if columns.count(text_field) > 1:
            raise InputError(f"{path} has several columns named `{text_field}`.", "Rename all but one.")
        for row in rows:
            where = f"{file_name}, line {table.line_num}"
            if len(row) != len(columns):
                raise InputError(f"{where} has {len(row)} values, and the first row names {len(columns)}.", fix)
            yield _field(dict(zip(columns, row, strict=True)), text_field, where)
    except csv.Error as error:
        raise InputError(f"{path}, line {table.line_num} cannot be read: {error}.", fix) from None


def read_parquet(
    file: BufferedReader, path: Location, text_field: str, choose: Callable[[range], list[int]] = list
) -> Iterator[str]:
    """Yields the text of each record in the row groups that `choose` picks."""
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)  # not a whole row group at once
        column, groups = _column(table.schema_arrow.names, text_field, path), choose(range(table.num_row_groups))
        batches = table.iter_batches(batch_size=256, row_groups=groups, columns=[column], use_threads=False)
        yield from _texts(batches, column, text_field, path)
    except ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}", "Download it again.") from None


def read_arrow(file: BufferedReader, path: Location, text_field: str) -> Iterator[str]:
    """Reads an Arrow stream, as the datasets library saves it, or an Arrow file."""
    from pyarrow import ArrowException, ipc

    def validated(batch: Any) -> Any:
        batch.validate(full=True)  # pyarrow trusts a file's offsets, and would crash on damaged ones
        return batch

    if file.peek(8).startswith(_ARROW_FILE_START):
        file.read(len(_ARROW_FILE_START))
    try:
        stream = ipc.open_stream(file)
        column = _column(stream.schema.names, text_field, path)
        yield from _texts(map(validated, stream), column, text_field, path)
    except ArrowException as error:
        raise InputError(f"{path} is not a whole Arrow file: {error}", "Download it again.") from None


READERS: dict[str, Reader] = {
    **dict.fromkeys(["jsonl", "ndjson", "json"], read_json),
    **dict.fromkeys(["txt", "text", "md"], read_plain_text),
    "csv": read_csv,
    "tsv": partial(read_csv, dialect="excel-tab"),
    "parquet": read_parquet,
    "arrow": read_arrow,
}


def has_separate_lines(read: Reader, file: BufferedReader) -> bool:
    """Whether any run of the file's lines can be read without the others."""
    return read is read_plain_text or (read is read_json and not _is_json_array(file))


def _is_json_array(file: BufferedReader) -> bool:
    return file.peek(64).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def _decoded(file: BufferedReader) -> TextIOWrapper:
    """Decodes UTF-8. Bad bytes become surrogates, so that `_check_utf8` can name their line."""
    return TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


def _check_utf8(text: str, path: Location, first_line: int) -> None:
    bad = text.find("\0")  # UTF-16 without a byte order mark is full of them
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line = first_line + text.count("\n", 0, bad)
        raise InputError(f"{path}, line {line} is not UTF-8 text.", "Save it again as UTF-8.")


def _whole_text(file: BufferedReader, path: Location, fix: str) -> str:
    decoded = _decoded(file)
    text = decoded.read(MAX_DOCUMENT_CHARACTERS + 1)
    decoded.detach()  # or it would close the file, whose position the caller still reads
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(f"{path} {_TOO_LONG}.", fix)
    _check_utf8(text, path, 1)
    return text


def _lines(file: BufferedReader, path: Location, fix: str) -> Iterator[str]:
    with _decoded(file) as decoded:
        for number, line in enumerate(iter(lambda: decoded.readline(MAX_DOCUMENT_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_DOCUMENT_CHARACTERS:
                raise InputError(f"{path}, line {number} {_TOO_LONG}.", fix)
            _check_utf8(line, path, number)
            yield line


def _json_lines(file: BufferedReader, path: Location, fix: str) -> Iterator[tuple[str, Any]]:
    name = str(path)
    for number, line in enumerate(_lines(file, path, fix), start=1):
        if not line.isspace():
            yield f"{name}, line {number}", _parse_json(line.rstrip("\n"), name, number, fix)


def _json_array(file: BufferedReader, path: Location, fix: str) -> Iterator[tuple[str, Any]]:
    name = str(path)
    for number, record in enumerate(_parse_json(_whole_text(file, path, fix), name, 1, fix), start=1):
        yield f"{name}, record {number}", record


def _parse_json(text: str, name: str, first_line: int, fix: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, cause = first_line + error.lineno - 1, f"{error.msg} (column {error.colno})"
    except (ValueError, RecursionError) as error:
        line, cause = first_line, str(error)
    raise InputError(f"{name}, line {line} is not JSON: {cause}.", fix)


def _column(names: list[str], text_field: str, path: Location) -> str:
    """Returns the column that is the text field, or that holds it."""
    column = text_field if text_field in names else text_field.partition(".")[0]
    if column not in names:
        raise _no_field(dict.fromkeys(names), text_field, str(path))
    return column


def _texts(batches: Iterable[Any], column: str, text_field: str, path: Location) -> Iterator[str]:
    name = str(path)
    for number, value in enumerate((value for batch in batches for value in batch.column(column)), start=1):
        try:
            record = {column: value.as_py()}
        except UnicodeDecodeError:
            raise InputError(f"{name}, record {number} is not UTF-8 text.", _FIX_RECORD) from None
        yield _field(record, text_field, f"{name}, record {number}")


def _field(record: dict[str, Any], text_field: str, where: str) -> str:
    """Returns a record's text, or "" for a null. Dots lead into nested fields, unless a field has that very name."""
    value: Any = record
    for key in [text_field] if text_field in record else text_field.split("."):
        if not isinstance(value, dict) or key not in value:
            raise _no_field(record, text_field, where)
        if (value := value[key]) is None:
            return ""
    if isinstance(value, dict):
        raise _no_field(record, text_field, where)
    if not isinstance(value, str):
        raise InputError(f"{where}: `{text_field}` is {value!r:.40}, not text.", _FIX_RECORD)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a surrogate pair.", _FIX_RECORD) from None
    return value


def _no_field(record: dict[str, Any], text_field: str, where: str) -> InputError:
    names = []
    for name, value in record.items():
        names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]
    fix = f"Set text_field to one of: {', '.join(name[:60] for name in names[:30])}." if names else _FIX_RECORD
    return InputError(f"{where} has no `{text_field}` that holds text.", fix)
