import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from graft.core.errors import InputError
from graft.core.yaml_files import dump_yaml, override, read_documents, read_yaml

TEXT = "# 설정\nmodel: 모델\ndata:\n  - {path: a.txt, weight: 0.75}\n"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "config.yaml"

    def saved(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return path

    return saved


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8-sig"),
        (TEXT.replace("\n", "\r\n"), "utf-16"),
        (f"---\n{TEXT}---\n", "utf-8"),
        (TEXT.replace("\n", "  \n\n").rstrip(), "utf-8"),
    ],
    ids=range(4),
)
def test_a_config_as_editors_save_it(saved, text, encoding):
    assert read_yaml(saved(text, encoding)) == {"model": "모델", "data": [{"path": "a.txt", "weight": 0.75}]}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(word, word) for word in ("no", "on", "2024-01-02", "1:30", "0123456", "0x1F", ".inf", "1.2.3")],
        *[
            ("3e-4", 3e-4),
            ("!!float 2", 2.0),
            (".5", 0.5),
            ("1.", 1.0),
            ("10_000", 10_000),
            ("-7", -7),
            ("True", True),
            ("~", None),
        ],
    ],
)
def test_scalars_mean_what_people_mean(saved, text, value):
    for read in (read_yaml(saved(f"key: {text}")), override({}, [f"key={text}"])):
        assert repr(read["key"]) == repr(value)


def test_anchors_and_several_documents(saved):
    path = saved("a: &shared {x: 1, y: 2}\nb: {<<: *shared, y: 3}\n---\nc: 1")
    assert read_documents(path) == [{"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}, {"c": 1}]
    with pytest.raises(InputError, match="2 YAML documents"):
        read_yaml(path)


WINDOWS_PATHS = [r"C:\Users\me", r"D:\new\train.txt", r"models\base", r".\runs", r"My Models\mistral"]


@pytest.mark.parametrize("path", WINDOWS_PATHS)
def test_a_windows_path_is_kept(saved, path):
    assert read_yaml(saved(f"a: {path}\nb: '{path}'\nc: {json.dumps(path)}")) == dict.fromkeys("abc", path)


@pytest.mark.parametrize("text", ["Q:\nWhat", "one line\nand the next", "“Hei”\xa0!", "ko한"])
def test_quoted_text_is_kept(saved, text):
    assert read_yaml(saved(f"a: {json.dumps(text)}\nb: {json.dumps(text, ensure_ascii=False)}")) == {
        "a": text,
        "b": text,
    }


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no settings"),
        ("- a", "no settings"),
        ("a: 1\nb: 2\na: 3", "twice, again on line 3"),
        ("a:\n\tb: 1", "(?s)line 2.*tabs"),
        ("a:\n\xa0\xa0b: 1\n\xa0\xa0c: 2", "line 2 has a no-break"),
        ("a: 1\nb:\xa02", "line 2 has a no-break"),
        ("a: org/name\u200b", "U.200B"),
        ("a: 1\nfilter: “mlp”", "line 2 has a curly quote"),
        *[(f'a: "{path}"', "single quotes") for path in WINDOWS_PATHS],
        ("```yaml\na: 1\n```", "Remove the ``` lines"),
        ("---\ntags: [a]\n---\n# Card\nText.\n\nIt used:\n```yaml\na: 1\n```", "all that lies outside them"),
        ("a:\n  b: 1\n  c:2\nd: 3", "a space after each colon"),
        ("model: @trained", "quote"),
        ("model: */x", "quote"),
        ("a: !!python/object/apply:os.getcwd []", "cannot be read"),
        ("a: {{name}}", "in quotes"),
        ("a: !!bool maybe", "cannot be read"),
        ("a: !!set [1]", "cannot be read"),
        ("a: !!timestamp 2024-01-02", "cannot be read"),
        ("a: " + "[" * 5000, "limit of 32"),
        ("a: &a [*a]", "limit of 32"),
        (BOMB, "limit of 200,000"),
        pytest.param(f"a: [&s {'x' * 20_000}{', *s' * 600}]", "10,000,000 characters", id="a long aliased text"),
        ("#" * 1_000_001, "1 MB limit"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_config_is_explained(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        read_yaml(saved(text))


@pytest.mark.parametrize("name", ["merge.yml", "merge.yaml.txt"])
def test_a_config_saved_with_another_ending_is_pointed_out(name, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=f"Did you mean {name}"):
        read_yaml(tmp_path / "merge.yaml")


def test_another_encoding_is_refused_and_not_misread(saved):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_yaml(saved(TEXT, "euc-kr"))


PIECES = ["a", "1", ": ", "\n", "  ", "- ", "[", "]", "{", "}", ",", "&a ", "*a", "<<", "? ", "'", "!!int ", "!!map "]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_any_text_gives_plain_settings_or_a_clean_error(saved, text):
    with suppress(InputError):
        assert json.dumps(read_yaml(saved(f"a: {text}"))).startswith("{")
    assert "a" in override({}, [f"a={text}"])


def test_overrides_change_a_copy_and_only_what_they_name():
    shared = {"path": "a"}
    original = {"data": [shared, shared]}
    changed = override(original, ["data.0.path=x=y", "data.2={path: c}", "model=@base", "new.deep=1"])
    assert changed == {"data": [{"path": "x=y"}, shared, {"path": "c"}], "model": "@base", "new": {"deep": 1}}
    assert original == {"data": [{"path": "a"}, {"path": "a"}]}


@pytest.mark.parametrize("assignment", ["steps", "=1", "data.5.path=x", "data.path=x", "steps.a=1"])
def test_a_bad_override_is_explained(assignment):
    with pytest.raises(InputError, match="--set"):
        override({"data": [{}], "steps": 1}, [assignment])


texts = st.text() | st.sampled_from(["no", "1e3", "007", "12:00", "~", "line one \n" * 30, "C:\\a\tb", "“a”\xa0"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["b", "a", "no"]), inner),
    max_leaves=5,
)


@given(values)
def test_what_is_dumped_reads_back_the_same_in_yaml_1_1(value):
    assert repr(yaml.safe_load(dump_yaml({"b": value, "a": 1}))) == repr({"b": value, "a": 1})


def test_a_dump_is_plain_block_yaml_that_graft_reads_back(saved):
    settings = {"name": "모델", "models": [{"weight": 1e-5}], "language": "no", "step": "1e3"}
    assert dump_yaml(settings) == "name: 모델\nmodels:\n- weight: 1.0e-05\nlanguage: 'no'\nstep: '1e3'\n"
    assert read_yaml(saved(dump_yaml(settings))) == settings
