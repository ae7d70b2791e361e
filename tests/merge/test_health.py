"""Damaged models are named, and healthy ones raise no alarm."""

import ml_dtypes
import numpy as np
import pytest

from graft.core.errors import InputError
from tests.merge.support import (
    EMBEDDING,
    HEAD,
    METHODS,
    MLP,
    PretendHosts,
    add_tokens,
    average,
    bare,
    edit_json,
    family,
    fine_tune,
    make_chatty,
    merged,
    merged_values,
    model_bytes,
    recipe,
    rename_token,
    run,
    spoil,
)
from tests.support.command import graft, graft_json
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.outside import SMOL, SMOL_INSTRUCT, cached_model
from tests.support.tiny import VOCABULARY, load_tensors, read_json, write_yaml


def test_ninety_models_with_an_inf_a_huge_value_and_clashing_tokens(tmp_path):
    faults = {17: {"edit": spoil(HEAD, np.inf)}, 55: {"edit": spoil(EMBEDDING, 1e12)}, 70: {"spread": 0.2}}
    names = [f"model{i:02}" for i in range(90)]
    for i, name in enumerate(names):
        make_chatty(fine_tune(tmp_path / name, i + 1, ml_dtypes.bfloat16, **faults.get(i, {})))
    for i, token in {3: "[INST]", 40: "<|eot_id|>", 81: "<|eot_id|>"}.items():
        make_chatty(
            rename_token(tmp_path / names[i], "<|im_end|>", token), token, template=f"{{{{ messages }}}}{token}"
        )
    config = write_yaml(tmp_path / "merge.yml", {"merge_method": "karcher", "models": [{"model": n} for n in names]})
    command, out = ["merge", config, "out"], tmp_path / "out"

    refusal = graft(*command, code=2, cwd=tmp_path).stderr
    assert "model03, model40, model81" in refusal and "id 2:" in refusal and len(refusal.splitlines()) < 15
    assert not out.exists()

    with config.open("a", encoding="utf-8") as file:
        file.writelines(line[4:] + "\n" for line in refusal.splitlines()[-3:])
    refusal = graft(*command, code=2, cwd=tmp_path).stderr
    assert f"model17: {HEAD} holds an inf" in refusal
    assert f"model55: {EMBEDDING} holds a value of size 1e+12" in refusal.replace("9.99e+11", "1e+12")
    assert "2 problems" in refusal and not list(out.glob("*.safetensors")) and not (out / "config.json").exists()
    assert read_json(out / ".graft" / "merge.json")["done"] == []

    result = graft_json(*command, "--set", "on_bad_donor=skip", cwd=tmp_path)
    assert [(s["model"], s["tensor"]) for s in result["skipped"]] == [("model17", HEAD), ("model55", EMBEDDING)]
    assert [each["model"] for each in result["distances"] if each["outlier"]] == ["model70"]
    assert len(result["tokenizers"]) == 3
    assert all(np.abs(values).max() < 3 for values in load_tensors(out).values())
    assert read_json(out / "generation_config.json")["eos_token_id"] == 2
    assert read_json(out / "config.json")["vocab_size"] == VOCABULARY + 2
    page = (out / "report.html").read_text(encoding="utf-8")
    assert page.count("<td style=") == 90 * 90 and "an inf" in page and "http" not in page
    assert "model17" in (out / "README.md").read_text(encoding="utf-8").partition("left out")[2]


SKIP_SAMPLE = {"linear", "slerp", "nearswap", "karcher", "ties", "model_stock", "sce"}


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"passthrough"} if EXHAUSTIVE else SKIP_SAMPLE))
def test_a_skipped_model_is_as_if_unlisted_for_that_tensor_alone(method, tmp_path, small_tiles):
    base, models = family(tmp_path)
    count = METHODS[method][0]
    models[count - 1] = fine_tune(tmp_path / "bad", 9, edit=spoil(MLP, np.nan))
    settings = recipe(method, base, models)
    with pytest.raises(InputError, match=f"bad: {MLP} holds a NaN"):
        run(settings, tmp_path / "out")
    hosts, done = PretendHosts(1), set(read_json(tmp_path / "out" / ".graft" / "merge.json")["done"])
    run(settings | {"on_bad_donor": "skip"}, tmp_path / "out", hosts)
    assert HEAD in done and {p.output.name for task in hosts.tasks for p in task} == load_tensors(base).keys() - done

    if count < 3:
        expected = load_tensors(models[0] if count == 2 else base)
    else:
        expected = merged(settings | {"models": settings["models"][:2]}, tmp_path / "without")
    out = load_tensors(tmp_path / "out")
    np.testing.assert_allclose(out[MLP], expected[MLP], atol=1e-6)
    assert not np.allclose(out[HEAD], expected[HEAD], atol=1e-4)
    run(settings | {"on_bad_donor": "skip"}, tmp_path / "at once", PretendHosts(40))
    assert model_bytes(tmp_path / "at once") == model_bytes(tmp_path / "out")


def test_skipping_does_not_shrink_an_unnormalized_average(tmp_path):
    parameters = {"weight": 0.5, "normalize": False}
    assert merged_values(tmp_path, "linear", [4], [np.inf], parameters=parameters, on_bad_donor="skip") == [4]


def test_a_bad_base_cannot_be_skipped(tmp_path):
    with pytest.raises(InputError, match=r"0.safetensors: w holds a NaN.*it is the base"):
        merged_values(tmp_path, "ties", [np.nan], [1], [2], parameters={"weight": 1}, on_bad_donor="skip")


@pytest.mark.parametrize("row", [3, VOCABULARY])
def test_a_skipped_model_still_gives_its_own_tokens_if_they_are_healthy(row, tmp_path):
    def edit(tensors):
        tensors[HEAD][row, 0] = 1e12

    bad = add_tokens(fine_tune(tmp_path / "bad", 9, edit=edit, vocab_size=VOCABULARY + 1), "<own>")
    settings = average(*family(tmp_path, 2)[1], bad, tokenizer_source="union", on_bad_donor="skip")
    if row == VOCABULARY:
        with pytest.raises(InputError, match="a token that no other model has"):
            run(settings, tmp_path / "out")
    else:
        np.testing.assert_allclose(merged(settings, tmp_path / "out")[HEAD][-1], load_tensors(bad)[HEAD][-1], rtol=1e-6)


def peaked(peak, scale=0.02):
    values = np.random.default_rng(0).normal(0, scale, 5000)
    values[1234] = peak
    return values


@pytest.mark.parametrize(
    ("inputs", "ratio", "absurd"),
    [
        ([peaked(0), peaked(1e5)], 1000, {1}),
        ([peaked(0), peaked(0, scale=1e6), peaked(0)], 1000, {1}),
        ([peaked(1e12)], 1000, {0}),
        ([peaked(1e12), peaked(0), peaked(1e12)], 1000, {0, 2}),
        ([peaked(400), peaked(450), peaked(380)], 1000, set()),
        ([peaked(0, scale=0), peaked(0, scale=1)], 1000, set()),
        ([peaked(0), peaked(20)], 1000, set()),
        ([peaked(0), peaked(20)], 100, {1}),
    ],
)
def test_absurd_is_relative_to_the_tensor_and_to_the_other_models(inputs, ratio, absurd, tmp_path):
    files = [bare(tmp_path / f"{i}.safetensors", w=x.astype(np.float32)) for i, x in enumerate(inputs)]
    try:
        run(average(*files, absurd_ratio=ratio), tmp_path / "out")
        complaint = ""
    except InputError as error:
        complaint = str(error)
    assert {i for i, file in enumerate(files) if f"{file}: w holds a value" in complaint} == absurd


def test_a_value_that_overflows_the_output_type_is_never_written(tmp_path):
    with pytest.raises(InputError, match=r"Merging w gives 8e\+04, which overflows float16"):
        merged_values(tmp_path, "passthrough", [1, 400], parameters={"scale": 200}, out_dtype="float16")
    [partial] = (tmp_path / "out").glob("*.partial")
    assert partial.read_bytes()[-4:] == bytes(4)


def test_integer_buffers_must_be_equal(tmp_path):
    files = [bare(tmp_path / f"{i}.safetensors", ids=np.arange(4) + i) for i in range(2)]
    with pytest.raises(InputError, match=r"1.safetensors: ids holds other integers"):
        run(average(*files), tmp_path / "out")


def test_real_models_raise_no_alarm_and_their_distance_is_estimated_well(tmp_path):
    folders = [cached_model(name) for name in (SMOL, SMOL_INSTRUCT)]
    result = run(average(*folders, absurd_ratio=100), tmp_path / "out")
    a, b = map(load_tensors, folders)
    sums = np.zeros(2)
    for x, y in ((a[name].astype(np.float32), b[name].astype(np.float32)) for name in a):
        sums += np.square(x - y).sum(), (np.square(x).sum() + np.square(y).sum()) / 2
    assert result["skipped"] == []
    assert result["distances"][0]["distance"] == pytest.approx(np.sqrt(sums[0] / sums[1]), rel=0.05)


def test_names_stay_text_in_the_report_and_the_card(tmp_path):
    odd = fine_tune(tmp_path / "<script>`x` & y", 1)
    edit_json(odd / "config.json", _name_or_path="/somewhere/private")
    run(average(odd, fine_tune(tmp_path / "plain", 2)), tmp_path / "out")
    assert "<script>" not in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert f"- `` {odd.name} ``: " in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert "_name_or_path" not in read_json(tmp_path / "out" / "config.json")


def test_the_stored_mask_constant_of_older_models_is_not_damage(tmp_path):
    tensors = {"layers.0.attention.masked_bias": np.float16(-np.inf), "w": np.float16([1])}
    files = [bare(tmp_path / f"{i}.safetensors", **tensors) for i in range(2)]
    assert merged(average(*files), tmp_path / "out")["layers.0.attention.masked_bias"] == -np.inf


def test_the_base_still_fills_embeddings_when_skipping_leaves_one_model(tmp_path):
    base, survivor = fine_tune(tmp_path / "base", 0), rename_token(fine_tune(tmp_path / "a", 1), "<|im_start|>", "<a>")
    settings = recipe("model_stock", base, [survivor, fine_tune(tmp_path / "bad", 2, edit=spoil(HEAD, np.nan))])
    out = merged(settings | {"tokenizer_source": "base", "on_bad_donor": "skip"}, tmp_path / "out")[HEAD]
    np.testing.assert_array_equal(out[1:3], [load_tensors(base)[HEAD][1], load_tensors(survivor)[HEAD][2]])


def test_two_unrelated_models_are_remarked_on(tmp_path, said):
    files = [bare(tmp_path / f"{i}.safetensors", w=np.random.default_rng(i).normal(size=999)) for i in (1, 2)]
    assert all(each["outlier"] for each in run(average(*files), tmp_path / "out")["distances"])
    assert any("look unrelated" in text for text in said)
