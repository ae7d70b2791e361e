"""`graft merge` as people type it."""

import json
import subprocess
import sys

import numpy as np
import pytest

from graft.cli import main
from graft.core import progress
from graft.core.errors import InputError
from tests.merge.support import MLP, average, family, make_chatty, model_bytes, recipe, run
from tests.support.multimodal import LAYOUTS, tiny_wrapper
from tests.support.tiny import load_tensors, write_yaml


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `graft merge` in this process, in a folder that holds base, tune1, tune2 and tune3."""
    family(tmp_path)
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["graft", "merge", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == code, printed.err
        return printed

    yield run_command
    progress.listen(None)


def test_a_dry_run_tells_what_would_happen_and_writes_nothing(command, tmp_path):
    make_chatty(tmp_path / "tune3")
    config = write_yaml(tmp_path / "m.yml", recipe("ties", "base", ["tune1", "tune2", "tune3"]))
    text = command(config, "out", "--dry-run").out
    assert "base and 2 more" in text and "<|im_end|>" in text and "3 passes" in text and "each byte once" in text
    estimate = json.loads(command(config, "out", "--dry-run", "--json").out)
    size = sum(values.nbytes for values in load_tensors(tmp_path / "base").values())
    assert estimate["bytes_to_read"] == 4 * size and size < estimate["output_bytes"] < 1.2 * size
    assert not (tmp_path / "out").exists()


def test_a_pasted_mergekit_command_runs_and_idle_flags_say_so(command, tmp_path):
    config = write_yaml(tmp_path / "m.yml", recipe("dare_ties", "base", ["tune1", "tune2"]))
    idle = "--cuda --lazy-unpickle --no-safe-serialization --trust-remote-code -v --device=cuda --lora-merge-cache"
    working = "--out-shard-size 0.00006B --random-seed=7 -j2 --no-copy-tokenizer --no-write-model-card --allow-crimes"
    printed = command(*idle.split(), "cache", config, "out", *working.split(), "--quiet")
    assert printed.out == "" and printed.err.count("has no effect") == len(idle.split()) == printed.err.count("\n")
    run(recipe("dare_ties", "base", ["tune1", "tune2"]) | {"seed": 7}, tmp_path / "seeded")
    np.testing.assert_array_equal(load_tensors(tmp_path / "out")[MLP], load_tensors(tmp_path / "seeded")[MLP])
    names = {file.name for file in (tmp_path / "out").iterdir()}
    assert "model.safetensors.index.json" in names and not {"tokenizer.json", "README.md"} & names


def test_the_stored_config_makes_the_same_model_again(command, tmp_path):
    settings = recipe(
        "della", "base", ["tune1", "tune2"], weight=[{"filter": "mlp", "value": [0, 1]}, {"value": "1e-1"}]
    )
    settings |= {
        "tokenizer": {"tokens": {"<x>": {"source": {"kind": "zero"}}, "a": {"source": "tune1", "force": True}}}
    }
    command(write_yaml(tmp_path / "m.yml", settings), "out", "--set", "seed=3", "--set", "dtype=bf16")
    assert "unknown" not in command("out/mergekit_config.yml", "again").err
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "again")


def test_keys_that_change_nothing_are_ignored_in_mergekit_files_and_errors_elsewhere(command, tmp_path):
    plain = recipe("ties", "base", ["tune1", "tune2"])
    models = [{"model": "tune1", "name": "Korean", "parameters": {"normalize": True}}, {"model": "tune2"}]
    models[1]["layer_range"] = [0, 2]
    parameters = plain["parameters"] | {"creativity": 2, "t": 0.5}
    parameters["weight"] = [{"filter": "block_sparse_moe", "value": 1}, {"value": 0.4}]
    idle = {
        "licence": "mit",
        "random_seed": 7,
        "tokenizer_type": "LlamaTokenizer",
        "int8_mask": True,
        "normalize": True,
    }
    settings = plain | idle | {"models": models, "parameters": parameters}
    warnings = command(write_yaml(tmp_path / "m.yml", settings), "out").err
    assert all(f"`{key}`" in warnings for key in [*idle, "models.0.name", "creativity", "t", "block_sparse_moe"])
    run(plain, tmp_path / "plain")
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "plain")
    assert "unknown key `licence`" in command("m.yml", "other", "--set", "licence=mit", code=2).err
    assert "`parameters.boost`" in command("m.yml", "other", "--set", "parameters.boost=2", code=2).err
    with pytest.raises(InputError, match="unknown key `licence`"):
        run(settings, tmp_path / "other")


def ties(entry=(), **settings):
    return recipe("ties", "base", []) | {"models": [{"model": "tune1", **dict(entry)}]} | settings


def by_filter(text):
    return recipe("slerp", "base", ["tune1"], t=[{"filter": text, "value": 0.9}, {"value": 0.1}])


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        (ties(dtpye="float16"), "Did you mean `dtype`?"),
        (ties(merge_method="dare_ties", random_seed=1), "Did you mean `seed`?"),
        (ties(normalize=False), "Put it under `parameters`."),
        (ties({"wieght": 2}), "Did you mean `weight`, under `parameters`?"),
        (ties({"paramaters": {"density": 0.1}}), "Did you mean `parameters`?"),
        (ties({"layer_range": [0, 1]}), "Move it to an entry of a slice's `sources`"),
        (ties({"dtype": "float16"}), "Move it to the top level"),
        (ties({"parameters": {"Desnity": 0.1}}), "Did you mean `density`?"),
        (ties({"parameters": {"normalize": False}}), "is shared by all models"),
        (ties({"parameters": {"weight": [{"filtre": "mlp", "value": 1}]}}), "Did you mean `filter`?"),
        (recipe("ties", "base", ["tune1"], tokenizer_source="union"), "outside `parameters`"),
        ({"merge_mehtod": "linear", "models": ["tune1"]}, "Did you mean `merge_method`?"),
        (by_filter("self_atn"), "Did you mean `self_attn`?"),
        (by_filter("MLP"), "Did you mean `mlp`?"),
        (by_filter("*.mlp.*"), "A filter is plain text"),
        (by_filter("layers.7."), "`layers.7.` matches no tensor"),
        (recipe("ties", "base", ["tune1"], density=53), "`density` cannot be 53"),
        (recipe("slerp", "base", ["tune1"], t=[0, 50]), "`t` cannot be 50"),
        (recipe("karcher", None, ["tune1", "tune2"], max_iter=1e12), "`max_iter` cannot be"),
        (average("tune1", tokenizer={"pad_to_multiple_of": 10**12}), "pad_to_multiple_of"),
        (
            average(models=None, slices=[{"sources": [{"model": "tune1", "layer_range": [0, 2]}]}] * 501),
            "at most 1,000",
        ),
    ],
)
def test_a_slip_is_refused_with_what_was_meant(settings, text, command, tmp_path):
    assert text in command(write_yaml(tmp_path / "m.yml", settings), "out", code=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (average("tune1", "./tune9", "./absent"), "2 problems"),
        ({"models": ["tune1"]}, "`merge_method` is missing"),
        ({"merge_method": "linear"}, "exactly one of"),
        (average("tune1", dtype="int4"), "Use bfloat16"),
        (average("tune1", memory="lots"), "not a size"),
        (average("tune1", merge_method="ties"), "ties needs a base"),
        (
            {
                "merge_method": "slerp",
                "base_model": "base",
                "slices": [{"sources": [{"model": "tune1", "layer_range": [0, 2]}]}],
            },
            "base is not among the sources",
        ),
        ({"base_model": "base", "experts": []}, "mergekit-moe"),
        (average("tune1", check="absent.txt"), "absent.txt does not exist"),
    ],
)
def test_bad_input_exits_2_before_any_work(settings, cause, command, tmp_path):
    error = command(write_yaml(tmp_path / "m.yml", settings), "out", code=2).err
    assert cause in error and "fix:" in error and not (tmp_path / "out").exists()


def test_the_forms_that_model_cards_print_give_the_same_model(command, tmp_path):
    plain = average("tune1", "tune2", tokenizer_source="tune2")
    slices = [{"sources": [{"model": {"model": {"path": m}}, "layer_range": [0, 2]} for m in ("tune1", "tune2")]}]
    card = plain | {"models": None, "modules": {"default": {"slices": slices}}, "tokenizer_source": "model:tune2"}
    assert "warning" not in command(write_yaml(tmp_path / "card.yml", card), "card").err
    run(plain, tmp_path / "plain")
    np.testing.assert_equal(load_tensors(tmp_path / "card"), load_tensors(tmp_path / "plain"))


def test_ranges_that_leave_out_the_last_layers_cause_a_warning(command, tmp_path):
    settings = average(models=None, slices=[{"sources": [{"model": "tune1", "layer_range": [0, 1]}]}])
    assert "last 1 of 2 layers" in command(write_yaml(tmp_path / "m.yml", settings), "out", "--dry-run").err


def test_an_output_among_the_inputs_is_no_match_and_can_be_renamed(command, tmp_path):
    config = write_yaml(tmp_path / "m.yml", average("tune*"))
    for _ in range(2):
        assert len(json.loads(command(config, "tune-mix", "--json").out)["inputs"]) == 3
    (tmp_path / "tune-mix").rename(tmp_path / "kept")
    assert command(config, "kept").out.endswith(f"Wrote {tmp_path / 'kept'}\n")


@pytest.mark.parametrize(("out", "fix"), [("out.gguf", "graft export"), ("out.safetensors", "graft reshard")])
def test_no_folder_is_made_where_a_file_was_meant(out, fix, command, tmp_path):
    assert fix in command(write_yaml(tmp_path / "m.yml", average("tune1")), out, code=2).err


def test_other_peoples_files_are_left_alone(command, tmp_path):
    before = model_bytes(tmp_path / "tune1")
    assert "did not write" in command(write_yaml(tmp_path / "m.yml", average("tune1")), "tune1", code=2).err
    assert model_bytes(tmp_path / "tune1") == before


def test_named_merges_run_in_the_order_that_they_need(command, tmp_path):
    documents = [
        average("second", "first"),
        average("first", "tune3", name="second"),
        average("tune1", "tune2", name="first"),
    ]
    config = write_yaml(tmp_path / "m.yml", *documents)
    command(config, "out", "--dry-run")
    assert not list(tmp_path.glob("out*"))
    result = json.loads(command(config, "out", "--json").out)
    a, b, c = (load_tensors(tmp_path / f"tune{i}")[MLP] for i in (1, 2, 3))
    np.testing.assert_allclose(load_tensors(tmp_path / "out")[MLP], (3 * a + 3 * b + 2 * c) / 8, atol=1e-7)
    assert result["merges"]["first"]["model"] == str(tmp_path / "out-intermediates" / "first")
    assert "Merging" not in command("--out-path", "out", config).err


@pytest.mark.parametrize(
    ("documents", "cause"),
    [
        ([average("b", name="a"), average("a", name="b")], "read each other"),
        ([average("tune1"), average("tune2")], "two merges of one name"),
        ([average("tune1", name="../up"), average("tune2")], "cannot be the name of a folder"),
        ([average("tune1", name="a"), average("a", "./absent")], "the final merge: The model"),
        ([average("tune1", name="a"), average("a", "tune1", parameters={})], "`weight` of @a is not set"),
        ([average("tune1", name="a", tokenizer={}), average("a", "./absent")], "the final merge: The model"),
    ],
)
def test_a_bad_file_of_several_merges_starts_none(documents, cause, command, tmp_path):
    assert cause in command(write_yaml(tmp_path / "m.yml", *documents), "out", code=2).err
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(("weight", "far_worse"), [(0.5, False), (4, True)])
def test_check_scores_the_result_beside_its_first_input(weight, far_worse, command, tmp_path):
    (tmp_path / "text.txt").write_text(
        "The river rose in the night, and the ferry stayed at the pier.", encoding="utf-8"
    )
    config = write_yaml(
        tmp_path / "m.yml", average("tune1", "tune2", parameters={"weight": weight, "normalize": False})
    )
    printed = command(config, "out", "--check", "text.txt", "--json", code=int(far_worse))
    check = json.loads(printed.out)["check"]
    assert (check["first_input"], check["far_worse"]) == ("tune1", far_worse)


@pytest.mark.parametrize("form", ["models", "whole slices", "wrappers"])
def test_a_merge_imports_no_jax_ray_or_transformers(form, tmp_path):
    if form == "wrappers":
        models = [tiny_wrapper(tmp_path / layout, "gemma3", layout=layout) for layout in LAYOUTS]
    else:
        models = family(tmp_path, 2, model_type="gpt_oss", _name_or_path="org/base")[1]
    settings = average(*models, tokenizer_source="union", chat_template="chatml")
    if form == "whole slices":
        settings |= {"models": None, "slices": [{"sources": [{"model": m, "layer_range": [0, 2]} for m in models]}]}
    config = write_yaml(tmp_path / "m.yml", settings)
    command = [sys.executable, "-X", "importtime", "-m", "graft", "merge", config, tmp_path / "out"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert {line.split()[-1] for line in imports.splitlines()} & {"numba", "jax", "ray", "transformers"} == {"numba"}
