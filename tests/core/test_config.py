from pathlib import Path
from typing import Annotated, ClassVar

import pytest
from pydantic import BeforeValidator, Field, model_validator

from graft.core.config import (
    Config,
    Keywords,
    ModelRef,
    PathRef,
    Size,
    TextRef,
    as_list,
    canonical_settings,
    list_refs,
    map_refs,
    near_miss,
    validate,
)
from graft.core.errors import InputError
from graft.core.sizes import format_size, parse_size
from graft.core.storage import locate


class Source(Config):
    path: str
    weight: float = Field(1, gt=0)

    guessed_keys: ClassVar = {"ratio": "weight"}


class Job(Config):
    data: Annotated[list[Source], BeforeValidator(as_list)]
    memory: Size = 0

    @model_validator(mode="after")
    def _fits(self):
        if len(self.data) > 2:
            raise ValueError("Give at most {two} sources")
        return self


def problems(settings):
    with pytest.raises(InputError) as raised:
        validate(Job, settings, "job.yaml")
    return [(error.cause, error.mend) for error in getattr(raised.value, "errors", [raised.value])]


def test_settings_as_people_write_them():
    job = validate(Job, {"data": {"path": 2024}, "memory": "2 GiB"}, "job.yaml")
    assert job == Job(data=[Source(path="2024")], memory=2**31)


def test_every_problem_is_reported_with_its_key_and_fix():
    assert problems({"data": [{"wieght": 1}, {"path": "a", "weight": 0}], "memory": "lots", "colour": 1}) == [
        ("job.yaml: `data.0.path` is missing.", "Add it."),
        ("job.yaml: unknown key `data.0.wieght`.", "Did you mean `weight`?"),
        ("job.yaml: `data.1.weight` cannot be 0.", "Input should be greater than 0."),
        ("job.yaml: `memory` cannot be 'lots'.", "'lots' is not a size such as 500MB or 2GiB."),
        ("job.yaml: unknown key `colour`.", "Use only: data, memory."),
    ]


def test_settings_that_clash_or_are_not_finite():
    assert problems({"data": [{"path": "a"}] * 3})[0][1] == "Give at most {two} sources."
    assert "finite" in problems({"data": {"path": "a", "weight": float("nan")}})[0][1]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (7, 7),
        ("5GB", 5 * 10**9),
        ("4.1g", 41 * 10**8),
        (" .5 KiB ", 512),
        ("2tb", 2 * 10**12),
        ("5 GB", 5 * 10**9),
        ("5Gi", 5 * 2**30),
        ("5", 5),
    ],
)
def test_sizes_are_exact(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1,5GB", "GB", "5iB", None, True])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


def test_sizes_are_shown_in_the_largest_unit():
    assert list(map(format_size, [0, 999, 1000, 999_999, 2e15])) == ["0 B", "999 B", "1.0 kB", "1.0 MB", "2000.0 TB"]


def test_a_guessed_key_is_refused_with_the_right_one():
    assert problems({"data": {"path": "a", "ratio": 2}}) == [("job.yaml: unknown key `data.0.ratio`.", "Use `weight`.")]


def test_a_misplaced_key_is_told_its_place():
    assert problems({"data": {"path": "a"}, "weight": 2})[0][1] == "Move it under `data`."


def test_a_number_is_neither_true_nor_endless():
    assert problems({"data": {"path": "a", "weight": True}})[0][1] == "Give a number."
    assert problems({"data": {"path": "a"}, "memory": "99999999TB"})[0][1] == "Give a smaller number."


@pytest.mark.parametrize(
    ("word", "meant"),
    [("desnity", "density"), ("Weight", "weight"), ("self-atn", "self_attn"), ("creativity_boost", None), ("x", None)],
)
def test_a_near_miss_is_told_from_an_invented_name(word, meant):
    assert near_miss(word, ["density", "weight", "self_attn", "t"]) == meant


def test_guessed_keys_are_inherited():
    class Longer(Source):
        guessed_keys: ClassVar = {"file": "path"}

    with pytest.raises(InputError, match=r"(?s)Use `weight`.*Use `path`"):
        validate(Longer, {"path": "a", "ratio": 2, "file": "b"}, "job.yaml")


def short_form(value):
    return f"{value['model']}+{value['lora']}" if isinstance(value, dict) else value


LongRef = Annotated[ModelRef, Field(min_length=1), BeforeValidator(short_form)]


class Part(Config):
    model: LongRef
    tokenizer: Annotated[LongRef, Keywords(("union", "base"))] | None = None
    note: str = "not a model"


class Inputs(Config):
    base: LongRef | None = None
    models: Annotated[list[ModelRef], BeforeValidator(as_list)] = Field(default=[])
    parts: dict[str, list[Part]] = Field(default={})
    valid: dict[str, TextRef] = Field(default={})
    cache: PathRef | None = None


INPUTS = {
    "base": {"model": "a", "lora": "b"},
    "models": "base",
    "parts": {"x": [{"model": "c", "tokenizer": "union"}, {"model": "c", "tokenizer": "d"}]},
    "valid": {"ko": "ko.txt"},
}


def test_references_are_listed_by_kind_at_any_depth():
    config = Inputs(**INPUTS, cache="tokens")
    assert list_refs(config, "model") == ["a+b", "base", "c", "d"]
    assert list_refs(config, "text") == ["ko.txt"]
    assert list_refs(config, "path") == ["tokens"]


def test_mapping_changes_only_references_and_leaves_unset_keys_unset():
    config = Inputs(**INPUTS)
    assert map_refs(config, "model", str.upper).model_dump(exclude_unset=True) == {
        "base": "A+B",
        "models": ["BASE"],
        "parts": {"x": [{"model": "C", "tokenizer": "union"}, {"model": "C", "tokenizer": "D"}]},
        "valid": {"ko": "ko.txt"},
    }
    assert map_refs(config, "text", str.upper).valid == {"ko": "KO.TXT"}
    assert config == Inputs(**INPUTS)


def test_references_take_paths_and_are_strings_in_a_schema():
    config = Inputs(base=Path("a"), models=[locate("gs://bucket/b")], valid={"ko": Path("ko.txt")})
    assert (config.base, config.models, config.valid) == ("a", ["gs://bucket/b"], {"ko": "ko.txt"})
    assert Inputs.model_json_schema()["properties"]["valid"]["additionalProperties"] == {"type": "string"}


def test_canonical_settings_ignore_keys_that_were_added_with_a_default():
    class LaterSource(Source):
        language: str = "any"

    class LaterJob(Job):
        data: list[LaterSource]
        epochs: int = 1

    assert canonical_settings(Job(data={"path": "a"}, memory="0GB")) == {"data": [{"path": "a"}]}
    assert canonical_settings(LaterJob(data=[{"path": "a"}])) == {"data": [{"path": "a"}]}
    later = LaterJob(data=[{"path": "a"}], epochs=2)
    assert canonical_settings(later, always=["memory"]) == {"data": [{"path": "a"}], "memory": 0, "epochs": 2}
