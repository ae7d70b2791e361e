import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata
from unittest.mock import patch

import pyarrow as pa
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import ipc, parquet
from upath import UPath

from graft.core import corpus_formats
from graft.core.corpus import check_corpus, find_files, read_corpus, read_documents
from graft.core.corpus_files import list_corpus
from graft.core.errors import InputError, JobError
from graft.core.storage import write_whole

TEXTS = ["첫 문서입니다.\n둘째 줄", "Hyvää päivää\u2028<|endoftext|> ", "third 🌱"]
COMPRESS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}


def as_jsonl(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def as_parquet(texts, field="text"):
    file = io.BytesIO()
    parquet.write_table(pa.table({"id": list(range(len(texts))), field: texts}), file, row_group_size=2)
    return file.getvalue()


def as_array(texts, field="text"):
    return json.dumps([{"id": 1, field: text} for text in texts], indent=1, ensure_ascii=False).encode()


def as_csv(texts, field="text", dialect="excel"):
    file = io.StringIO()
    csv.writer(file, dialect, lineterminator="\n").writerows([("id", field), *enumerate(texts)])
    return file.getvalue().encode()


def as_arrow(texts, field="text", writer=ipc.new_stream):
    file, table = io.BytesIO(), pa.table({"id": list(range(len(texts))), field: texts})
    with writer(file, table.schema) as stream:
        stream.write_table(table, max_chunksize=2)
    return file.getvalue()


WRITERS = {"a.jsonl": as_jsonl, "a.json": as_array, "a.csv": as_csv, "a.parquet": as_parquet, "a.arrow": as_arrow}
KINDS = {
    ".json": (as_array(TEXTS), TEXTS),
    ".csv": (as_csv(TEXTS), TEXTS),
    ".tsv": (as_csv(TEXTS, dialect="excel-tab"), TEXTS),
    ".arrow": (as_arrow(TEXTS), TEXTS),
    ".v2.arrow": (as_arrow(TEXTS, writer=ipc.new_file), TEXTS),
    ".txt": ("".join(TEXTS).encode(), ["".join(TEXTS)]),
    ".jsonl": (as_jsonl(TEXTS), TEXTS),
    ".parquet": (as_parquet(TEXTS), TEXTS),
}


@pytest.fixture(params=["disk", "gcs"])
def folder(request, tmp_path):
    return UPath(tmp_path) if request.param == "disk" else request.getfixturevalue("gcs") / "data"


def read(folder, name, data, field="text"):
    (folder / name).write_bytes(data)
    return list(read_corpus(str(folder / name), field))


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("kind", KINDS)
def test_reads_every_kind_under_every_compression(folder, kind, compression):
    data, documents = KINDS[kind]
    assert read(folder, f"ko{kind}{compression}", COMPRESS[compression](data)) == documents


@pytest.mark.parametrize("compression", [".gz", ".bz2", ".xz", ".zst"])
def test_compressed_files_joined_by_cat_are_read_to_the_end(tmp_path, compression):
    assert read(tmp_path, f"a.jsonl{compression}", COMPRESS[compression](as_jsonl(TEXTS)) * 2) == TEXTS * 2


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"<html>Not found</html>"])
@pytest.mark.parametrize(
    "name", [".jsonl.gz", ".jsonl.bz2", ".jsonl.xz", ".jsonl.zst", ".txt.zst", ".parquet", ".arrow"]
)
def test_a_broken_download_is_refused(folder, name, damage):
    kind, dot, compression = name[1:].partition(".")
    with pytest.raises(InputError, match=f"(?si)a{name} .*download it again"):
        read(folder, f"a{name}", damage(COMPRESS[dot + compression](KINDS[f".{kind}"][0])))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet"])
def test_a_git_lfs_pointer_is_not_taken_for_text(tmp_path, name):
    with pytest.raises(InputError, match="git lfs pull"):
        read(tmp_path, name, b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 99\n")


def test_a_lost_connection_is_not_blamed_on_the_file(gcs, monkeypatch):
    def cut_off(file, buffer):
        raise ConnectionResetError

    monkeypatch.setattr("gcsfs.core.GCSFile.readinto", cut_off)
    with pytest.raises(JobError, match="could not be reached"):
        read(gcs, "a.jsonl.bz2", b"anything")


def test_files_saved_on_windows_read_the_same(tmp_path):
    def saved(data):
        return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")

    assert read(tmp_path, "A.JSONL", saved(b"\n" + as_jsonl(TEXTS) + b" \n")) == TEXTS
    assert read(tmp_path, "A.TXT", saved(TEXTS[0].encode())) == TEXTS[:1]
    assert read(tmp_path, "A.JSON", saved(b"\n" + as_array(TEXTS))) == TEXTS
    assert read(tmp_path, "A.CSV", saved(as_csv(TEXTS) + b"\n")) == TEXTS


@pytest.mark.parametrize(("name", "write"), WRITERS.items())
def test_text_field_is_followed_and_blank_and_null_records_are_left_out(tmp_path, name, write):
    data = write(["", "one", None, " \n", "two"], "content")
    assert read(tmp_path, name, data, "content") == ["one", "two"]
    with pytest.raises(InputError, match=r"(?s)has no `text`.*one of: id, content"):
        read(tmp_path, name, data)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "open', "is not JSON"),
        (b'{"text":' * 100_000, "is not JSON"),
        (b"[]", "is not a JSON object"),
        (b'"text"', "is not a JSON object"),
        (b'{"text": 7}', "`text` is 7, not text"),
        (b'{"text": "\\ud83c"}', "half of a surrogate pair"),
        ('{"text": "한국어"}'.encode("cp949"), "is not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "is not UTF-8"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"a.jsonl.gz, line 3002.*{cause}"):
        read(tmp_path, "a.jsonl.gz", gzip.compress(as_jsonl(TEXTS) * 1000 + b"\n" + line + b"\n" + as_jsonl(TEXTS)))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.arrow"])
def test_dots_lead_into_nested_fields(tmp_path, name):
    data = WRITERS[name]([{"ko": "하나", "en": "one"}, None, {"ko": None, "en": "two"}], "translation")
    assert read(tmp_path, name, data, "translation.ko") == ["하나"]
    assert read(tmp_path, name, WRITERS[name](TEXTS, "a.b"), "a.b") == TEXTS
    for wrong in ("translation", "translation.fi"):
        with pytest.raises(InputError, match=r"translation\.ko, translation\.en"):
            read(tmp_path, name, data, wrong)


def test_a_table_keeps_any_text_as_it_is(tmp_path):
    texts = ["007", "NA", 'a, "quoted"\n\nword', "long " * 100_000]
    assert read(tmp_path, "a.csv", as_csv(texts)) == texts
    assert read(tmp_path, "a.csv", b'id, text\n1, one\n  \n,\n2, "two, three"\n') == ["one", "two, three"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", b"text\none\ntwo, three\n", "line 3 has 2 values"),
        ("a.csv", b'text\n"one\ntwo\n', "line 3 cannot be read"),
        ("a.csv", b"id;text\n1;one\n", "has another separator"),
        ("a.csv", b"text,text\none,two\n", "several columns"),
        ("a.csv", "text\npäivää\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.json", b'[\n{"text": "one"},\n]', "line [23] is not JSON"),
        ("a.json", b'[{"text": "one"}, "two"]', "record 2 is not a JSON object"),
    ],
)
def test_a_malformed_table_or_array_is_refused(tmp_path, name, data, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, data)


def test_a_bad_line_of_plain_text_and_a_bad_parquet_record_are_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt, line 3 is not UTF-8"):
        read(tmp_path, "a.txt", "one\r\ntwo\npäivää\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"a\.parquet, record 301: `text` is 7"):
        read(tmp_path, "a.parquet", as_parquet([*[None] * 300, 7]))
    with pytest.raises(InputError, match=r"a\.parquet, record 2 is not UTF-8"):
        read(tmp_path, "a.parquet", as_parquet(pa.array([b"one", b"\xff"]).view(pa.string())))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_a_document_over_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(corpus_formats, "MAX_DOCUMENT_CHARACTERS", 100)
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path, name, as_jsonl(["a" * 100]))


def test_globs_give_files_in_order_without_folders_or_hidden_files(folder):
    for name in ["b.txt", "a [1].txt", "가 #2.txt", "._b.txt", "deep.txt/c.txt"]:
        write_whole(folder / name, name.encode())
    assert list(read_corpus(f"{folder}/*.txt")) == ["a [1].txt", "b.txt", "가 #2.txt"]
    assert list(read_corpus(f"{folder}/**/c.txt")) == ["deep.txt/c.txt"]
    assert list(read_corpus(f"{folder}/a [1].txt")) == ["a [1].txt"]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("missing.txt", "does not exist"),
        ("*.parquet", "No file matches"),
        ("blank.*", "holds no text"),
        ("good.*", r"good\.zip is not a kind of corpus"),
    ],
)
def test_check_refuses(folder, pattern, cause):
    for name, data in {"blank.txt": b" \n", "blank.jsonl": b"", "good.txt": b"text", "good.zip": b"PK"}.items():
        (folder / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        check_corpus(str(folder / pattern))
    check_corpus(f"{folder}/*.txt")


def test_decomposed_text_is_composed_unless_a_stored_run_needs_it_as_it_is(tmp_path):
    decomposed = [unicodedata.normalize("NFD", text) for text in TEXTS]
    (tmp_path / "mac.jsonl").write_bytes(as_jsonl(decomposed))
    assert list(read_corpus(tmp_path / "mac.jsonl")) == TEXTS != decomposed
    assert list(read_documents(UPath(tmp_path / "mac.jsonl"), compose=False)) == decomposed


def test_the_existing_folder_before_a_pattern_is_no_pattern(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_whole(file := UPath(tmp_path / "[2026] korean" / "a.txt"), b"text")
    for pattern in (f"{file.parent}/*.txt", "[2026] korean/*.txt", "[[]2026] korean/*.txt", "./**/*.txt"):
        assert find_files(pattern) == [file]


def names_in(folder, names, split=None):
    for name in names:
        write_whole(folder / name, b"{}")
    return [file.path.removeprefix(f"{folder}/") for file in list_corpus(str(folder), split)]


def test_a_folder_stands_for_its_data_files(folder):
    data = ["a.jsonl", "data/b.parquet", "notes.txt"]
    others = ["README.md", "SOURCES.md", "LICENSE.txt", "load.py", "dataset_info.json", "state.json", ".cache/c.json"]
    assert names_in(folder, [*data, *others, "run/.graft/job.json", "run/metrics.jsonl"]) == data
    assert names_in(folder / "pages", ["README.md", "one.md"]) == ["one.md"]
    pages = ["a.md", "b.md", "c.md", "notice_1.txt"]
    assert names_in(folder / "mixed", [*pages, "requirements.txt"]) == pages
    with pytest.raises(InputError, match=r"b\.jsonl\.lz4 is not a kind of corpus"):
        names_in(folder / "packed", ["a.jsonl", "b.jsonl.lz4"])
    with pytest.raises(InputError, match="holds no data files"):
        names_in(folder / "empty", ["README.md"])


@pytest.mark.parametrize(
    ("train", "held_out", "others"),
    [
        (["data/train-0.parquet", "data/train-1.parquet"], ["data/validation-0.parquet"], ["data/test-0.parquet"]),
        (["extra.jsonl", "ko.train.jsonl"], ["ko.test.jsonl"], []),
        (["data.jsonl"], ["test.jsonl"], []),
        (["dev-blogs.csv", "train-00-of-01-9a8b7c6d5e.csv"], ["valid-00-of-01-1f2e3d4c5b.csv"], []),
        (["train/data-0.arrow"], ["dev/data-0.arrow"], []),
    ],
)
def test_a_folder_of_splits_gives_each_reader_its_own(tmp_path, train, held_out, others):
    names, folder = train + held_out + others, UPath(tmp_path)
    assert names_in(folder, names) == sorted(names)
    assert names_in(folder, names, "train") == train
    assert names_in(folder, names, "held_out") == held_out


def test_titles_are_not_taken_for_splits(tmp_path):
    for names in (["a.txt", "b.txt", "test.txt"], ["dev-blogs.csv", "news-train.csv", "test-prep.csv", "wiki.csv"]):
        assert names_in(UPath(tmp_path) / names[0], names, "train") == names


def test_messages_are_read_as_their_contents(tmp_path):
    data = as_jsonl([[{"role": "user", "content": "one"}, {"from": "gpt", "value": "two"}], []], "messages")
    assert read(tmp_path, "a.jsonl", data + b"null\n{}\n", "messages") == ["one\n\ntwo"]
    with pytest.raises(InputError, match="set `format: chat`"):
        read(tmp_path, "a.jsonl", data)


@given(st.lists(st.text() | st.none(), max_size=6), st.integers(1, 40), st.sampled_from([None, 1]))
def test_an_array_reads_the_same_wherever_its_pieces_end(texts, piece, indent):
    records = [{"n": -1.5e10, "ok": True, "text": text} for text in texts]
    stream = io.BufferedReader(io.BytesIO(json.dumps(records, indent=indent).encode()))
    with patch.object(corpus_formats, "_ARRAY_CHARACTERS", piece):
        assert [record.fields for record in corpus_formats.read_json(stream, "a", ["text"])] == records
