"""A reader for each kind of corpus file. It takes a stream, its name and the wanted fields, and yields records.

A malformed record is yielded as its error, so that the caller may skip it. A malformed file raises.
"""

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from io import BufferedReader, TextIOWrapper
from typing import Any, NamedTuple

from graft.core.errors import InputError
from graft.core.storage import Json, Location

BLOCK_BYTES = 4 << 20
MAX_DOCUMENT_CHARACTERS = 100_000_000
FIX_RECORD = "Correct or remove that record."
_TOO_LONG = "is over the limit of 100 million characters"
_ARRAY_CHARACTERS, _NOT_SPACE = 1 << 20, re.compile(r"\S")
_ARROW_FILE_START = b"ARROW1\0\0"  # what follows it is an Arrow stream


class Record(NamedTuple):
    where: str  # its file, and its line or number
    fields: Json | InputError
    is_row: bool = False  # of Parquet or Arrow, which give an object the keys of all others too, as nulls


# A reader may leave out the fields that are not wanted. Plain text goes into the first of them.
Reader = Callable[[BufferedReader, Location, Sequence[str]], Iterator[Record]]


def read_plain_text(file: BufferedReader, path: Location, wanted: Sequence[str]) -> Iterator[Record]:
    fix = "Split it. If each line is a document, convert it to JSONL, or train with `format: lines`."
    text = _whole_text(file, path, fix)
    yield Record(str(path), _utf8_error(text, path, 1) or {wanted[0]: text})


def read_text_lines(
    file: BufferedReader, path: Location, wanted: Sequence[str], first_line: int = 1
) -> Iterator[Record]:
    name = str(path)
    for number, line in enumerate(_lines(file, name, "Split that line.", first_line), first_line):
        yield Record(f"{name}, line {number}", _utf8_error(line, name, number) or {wanted[0]: line.rstrip("\n")})


def read_json(file: BufferedReader, path: Location, wanted: Sequence[str]) -> Iterator[Record]:
    """Reads an object from each line, or one array of objects."""
    if not _is_json_array(file):
        yield from read_json_lines(file, path, wanted)
        return
    name, fix = str(path), _json_fix(wanted)
    with _decoded(file) as decoded:
        for number, value in enumerate(_ArrayReader(decoded, name, fix), start=1):
            yield _json_record(value, f"{name}, record {number}", fix)


def read_json_lines(
    file: BufferedReader, path: Location, wanted: Sequence[str], first_line: int = 1
) -> Iterator[Record]:
    name, fix = str(path), _json_fix(wanted)
    for number, line in enumerate(_lines(file, name, fix, first_line), first_line):
        if not line.isspace():
            value = _utf8_error(line, name, number) or _parse_json(line.rstrip("\n"), name, number, fix)
            yield _json_record(value, f"{name}, line {number}", fix)


def read_csv(file: BufferedReader, path: Location, wanted: Sequence[str], dialect: str = "excel") -> Iterator[Record]:
    """Reads a table whose first row names its columns."""
    fix = 'Put a value in "quotes" if it holds a separator or a quote, and double each quote inside it.'
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))
    name, faults = str(path), []

    def checked_lines() -> Iterator[str]:
        for number, line in enumerate(_lines(file, name, fix), start=1):
            if error := _utf8_error(line, name, number):
                faults.append(error)
            yield line

    table = csv.reader(checked_lines(), dialect, strict=True, skipinitialspace=True)
    columns: list[str] = []
    while True:
        try:
            row = next(table, None)
        except csv.Error as error:
            faults.append(InputError(f"{name}, line {table.line_num} cannot be read: {error}.", fix))
            if "expected after" not in str(error):  # a quote that is left open has taken the rest of the file
                raise faults[0] from None
            row = []
        if row is None:
            return
        where = f"{name}, line {table.line_num}"
        if faults and not columns:
            raise faults[0]
        if faults:
            yield Record(where, faults[0])
            faults.clear()
        elif not "".join(row).strip():
            continue
        elif not columns:
            columns = [column.strip() for column in row]
            _check_columns(columns, wanted, name)
        elif len(row) != len(columns):
            yield Record(
                where, InputError(f"{where} has {len(row)} values, and the first row names {len(columns)}.", fix)
            )
        else:
            yield Record(where, dict(zip(columns, row, strict=True)))


def read_parquet(
    file: BufferedReader,
    path: Location,
    wanted: Sequence[str],
    choose: Callable[[list[range]], Iterable[range]] = list,
) -> Iterator[Record]:
    """Reads a Parquet file. `choose` is given the rows of each row group, and returns the rows to read, in order."""
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)  # not a whole row group at once
        columns, groups = _columns(table.schema_arrow.names, wanted), [range(0)]
        for index in range(table.num_row_groups):
            groups.append(range(groups[-1].stop, groups[-1].stop + table.metadata.row_group(index).num_rows))
        chosen = list(filter(None, choose(groups[1:])))
        for index, group in enumerate(groups[1:]):
            here = [rows for rows in chosen if rows.start < group.stop and group.start < rows.stop]
            first = group.start
            for batch in table.iter_batches(256, [index], columns, use_threads=False) if here else ():
                for rows in here:
                    start, stop = max(first, rows.start), min(first + len(batch), rows.stop)
                    if start < stop:
                        yield from _table_records(batch.slice(start - first, stop - start), columns, path, start)
                first += len(batch)
                if first >= here[-1].stop:
                    break
    except ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}", "Download it again.") from None


def read_arrow(file: BufferedReader, path: Location, wanted: Sequence[str]) -> Iterator[Record]:
    """Reads an Arrow stream, as the datasets library saves it, or an Arrow file."""
    from pyarrow import ArrowException, ipc

    if file.peek(8).startswith(_ARROW_FILE_START):
        file.read(len(_ARROW_FILE_START))
    try:
        stream, first = ipc.open_stream(file), 0
        columns = _columns(stream.schema.names, wanted)
        for batch in stream:
            batch.validate(full=True)  # pyarrow trusts a file's offsets, and would crash on damaged ones
            yield from _table_records(batch, columns, path, first)
            first += len(batch)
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
    return read in (read_plain_text, read_text_lines) or (read is read_json and not _is_json_array(file))


def _is_json_array(file: BufferedReader) -> bool:
    return file.peek(64).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def _decoded(file: BufferedReader) -> TextIOWrapper:
    """Decodes UTF-8. Bad bytes become surrogates, so that `_utf8_error` can name their line."""
    return TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


def _utf8_error(text: str, path: Location, first_line: int) -> InputError | None:
    bad = text.find("\0")  # UTF-16 without a byte order mark is full of them
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad < 0:
        return None
    line = first_line + text.count("\n", 0, bad)
    return InputError(f"{path}, line {line} is not UTF-8 text.", "Save it again as UTF-8.")


def _whole_text(file: BufferedReader, path: Location, fix: str) -> str:
    decoded = _decoded(file)
    text = decoded.read(MAX_DOCUMENT_CHARACTERS + 1)
    decoded.detach()  # or it would close the file, whose position the caller still reads
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(f"{path} {_TOO_LONG}.", fix)
    return text


def _lines(file: BufferedReader, name: str, fix: str, first_line: int = 1) -> Iterator[str]:
    with _decoded(file) as decoded:
        for number, line in enumerate(iter(lambda: decoded.readline(MAX_DOCUMENT_CHARACTERS + 1), ""), first_line):
            if len(line) > MAX_DOCUMENT_CHARACTERS:
                raise InputError(f"{name}, line {number} {_TOO_LONG}.", fix)
            yield line


class _ArrayReader:
    """Yields the values of a JSON array, and holds little more than one at a time."""

    def __init__(self, decoded: TextIOWrapper, name: str, fix: str) -> None:
        self.decoded, self.name, self.fix = decoded, name, fix
        self.text, self.at, self.line = "", 0, 1  # `line` is that of the text's start

    def __iter__(self) -> Iterator[Any]:
        self._take("[")
        is_open = self._peek() != "]" or not self._take("]")
        while is_open:
            yield self._value()
            is_open = self._take(",]") == ","
        if self._peek():
            raise self._error("Extra data", self.at)

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
                if end < len(self.text) or not self._read_more():  # a number may go on
                    self.at = end
                    return value
            except json.JSONDecodeError as error:
                position, may_be_cut = (
                    error.pos - self.at,
                    "Unterminated" in error.msg or error.pos > len(self.text) - 10,
                )
                if not (may_be_cut and self._read_more()):
                    raise self._error(error.msg, self.at + position) from None
            except (ValueError, RecursionError) as error:
                raise self._error(str(error), self.at) from None

    def _peek(self) -> str:
        """Returns the next character that is no space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._read_more():
                return ""
        self.at = found.start()
        return found[0]

    def _take(self, expected: str) -> str:
        if not (found := self._peek()) or found not in expected:
            raise self._error(f"Expecting {' or '.join(expected)}", self.at)
        self.at += 1
        return found

    def _read_more(self) -> bool:
        if len(self.text) - self.at > MAX_DOCUMENT_CHARACTERS:
            raise InputError(f"A record of {self.name} {_TOO_LONG}.", self.fix)
        if not (more := self.decoded.read(max(_ARRAY_CHARACTERS, len(self.text) - self.at))):
            return False
        self.line += self.text.count("\n", 0, self.at)
        self.text, self.at = self.text[self.at :] + more, 0
        if error := _utf8_error(self.text, self.name, self.line):
            raise error
        return True

    def _error(self, cause: str, position: int) -> InputError:
        line = self.line + self.text.count("\n", 0, position)
        return InputError(f"{self.name}, line {line} is not JSON: {cause}.", self.fix)


def _json_fix(wanted: Sequence[str]) -> str:
    return f'Write one object on each line, such as {{"{wanted[0]}": ...}}.'


def _parse_json(text: str, name: str, first_line: int, fix: str) -> Any:
    """Returns the value, or the error."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, cause = first_line + error.lineno - 1, f"{error.msg} (column {error.colno})"
    except (ValueError, RecursionError) as error:
        line, cause = first_line, str(error)
    return InputError(f"{name}, line {line} is not JSON: {cause}.", fix)


def _json_record(value: Any, where: str, fix: str) -> Record:
    if value is None:
        return Record(where, {})
    if not isinstance(value, dict | InputError):
        value = InputError(f"{where} is not a JSON object.", fix)
    return Record(where, value)


def _check_columns(columns: list[str], wanted: Sequence[str], name: str) -> None:
    for field in wanted:
        if len(columns) == 1 and field != columns[0] and field in re.split("[;,\t]", columns[0]):
            cause = f"{name} has another separator than its name says: {columns[0]!r:.80}."
            raise InputError(cause, "Save a .csv file with commas, and a .tsv file with tabs.")
        if columns.count(field) > 1:
            raise InputError(f"{name} has several columns named `{field}`.", "Rename all but one.")


def _columns(names: list[str], wanted: Sequence[str]) -> list[str]:
    """Returns the columns that are wanted fields or hold them. If there is none it returns all, for errors to name."""
    columns = (field if field in names else field.partition(".")[0] for field in wanted)
    return [column for column in dict.fromkeys(columns) if column in names] or names


def _table_records(batch: Any, columns: list[str], path: Location, first: int) -> Iterator[Record]:
    name = str(path)
    for number, values in enumerate(zip(*map(batch.column, columns), strict=True), start=first + 1):
        where = f"{name}, record {number}"
        try:
            yield Record(where, {column: value.as_py() for column, value in zip(columns, values, strict=True)}, True)
        except UnicodeDecodeError:
            yield Record(where, InputError(f"{where} is not UTF-8 text.", FIX_RECORD))
