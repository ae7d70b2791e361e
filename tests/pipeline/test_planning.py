"""`graft plan` on a recipe counts the parameters of the model that its earlier stages will write."""

import shutil
from functools import partial

import pytest

from graft.commands.plan import plan
from graft.commands.train import TrainConfig
from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS
from graft.models.lookup import open_model
from graft.models.tokenizer.new_tokens import read_new_token_ids
from graft.pipeline.recipes import Recipe
from graft.pipeline.recipes.planning import all_runs, plan_training
from graft.pipeline.run import plan_recipe, prepare_recipe, run_recipe
from tests.support.multimodal import WRAPPER_TYPES, tiny_wrapper
from tests.support.tiny import SAMPLE, tiny_model

KOREAN = str(SAMPLE / "ko.train.jsonl")
TRAIN = {"data": KOREAN, "steps": 2, "sequence_length": 16, "batch_size": 4}
PADDING_PARAMETERS = 128 * 32 * 2  # the plan may allow for one more block of embeddings, in both matrices


def expand(model="base", **settings):
    return {"expand": {"model": model, "init": "mean", **settings}}


def mean(*models, **tokenizer):
    return {"merge": {"merge_method": "linear", "models": models, "parameters": {"weight": 1}, "tokenizer": tokenizer}}


def specials(prefix, count):
    return [f"<{prefix}{index}>" for index in range(count)]


def planned(stages):
    training = {"train": TRAIN | {"model": f"@{list(stages)[-1]}"}}
    return plan_training(Recipe.from_json("test", stages | {"trained": training}), "v5e-4", False, 0.45)["parameters"]


def written(stages, out):
    return run_recipe(Recipe.from_json("test", stages), out, THIS_PROCESS)["model"]


def parameters_of(model):
    return plan(TrainConfig(model=model, **TRAIN), "v5e-4")["parameters"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    base = tiny_model(folder / "base")
    tiny_model(folder / "tied", tie_word_embeddings=True)
    written({"donor": expand(str(base), corpus=KOREAN, add=600)}, folder / "large")
    (folder / "words.txt").write_text("\n".join(chr(0xAC00 + 7 * index) for index in range(300)), encoding="utf-8")
    return folder


@pytest.fixture(autouse=True)
def here(inputs, monkeypatch):
    monkeypatch.chdir(inputs)


CASES = {
    "learned": {"a": expand(corpus=KOREAN, add=300)},
    "special": {"a": expand(special=specials("a", 300))},
    "transplant": {"a": expand(transplant=True, donor="large/donor")},
    "transplant from a stage": {"a": expand(special=specials("a", 500)), "b": expand(transplant=True, donor="@a")},
    "two expansions": {"a": expand(special=specials("a", 256)), "b": expand("@a", special=specials("b", 256))},
    "union": {"a": mean("base", "large/donor", source="union")},
    "union of stages": {
        "a": expand(special=specials("a", 256)),
        "b": expand(special=specials("b", 256)),
        "c": mean("@a", "@b", "base", source="union"),
    },
    "another model's tokenizer": {"a": mean("base", "large/donor", source="large/donor")},
    "listed tokens": {"a": mean("base", "base", tokens={t: {"source": {"kind": "zero"}} for t in specials("a", 300)})},
    "padding": {"a": mean("base", "base", source="base", pad_to_multiple_of=1024)},
}


@pytest.mark.parametrize("case", CASES)
def test_the_plan_has_the_vocabulary_that_the_stages_write(case, tmp_path):
    real = parameters_of(written(CASES[case], tmp_path))
    assert real > parameters_of("base") + PADDING_PARAMETERS
    assert real <= planned(CASES[case]) <= real + PADDING_PARAMETERS


def test_listed_words_are_allowed_for_with_the_tokens_that_lead_to_them(tmp_path):
    stages = {"a": expand(words="words.txt")}
    assert parameters_of("base") < parameters_of(written(stages, tmp_path)) <= planned(stages)


def test_an_untied_head_is_counted(tmp_path):
    stages = {"a": expand("tied", special=specials("a", 128), untie=True)}
    assert planned(stages) == parameters_of(written(stages, tmp_path))


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_a_multimodal_model_is_checked_and_planned_through_its_text_decoder(model_type, tmp_path):
    model = str(tiny_wrapper(tmp_path / "wrapper", model_type))
    stages = {"a": expand(model, special=specials("a", 128))}
    later = {"b": {"train": TRAIN | {"model": "@a"}}, "c": mean("@b", model, source="@b")}
    actions = plan_recipe(Recipe.from_json("test", stages | later), tmp_path / "checked")["stages"].values()
    assert [stage["action"] for stage in actions] == ["run"] * 3
    assert planned(stages) == parameters_of(written(stages, tmp_path / "out")) > parameters_of(model)


def test_a_merge_that_changes_the_number_of_layers_is_refused():
    def stack(*ranges):
        slices = [{"sources": [{"model": "base", "layer_range": layers}]} for layers in ranges]
        return {"a": {"merge": {"merge_method": "passthrough", "slices": slices}}}

    assert planned(stack([1, 2], [0, 1])) == parameters_of("base")
    with pytest.raises(InputError, match="changes the number of layers"):
        planned(stack([0, 2], [0, 2]))


def test_a_stage_has_the_context_that_an_earlier_one_extended(tmp_path):
    model = str(tiny_model(tmp_path / "short", max_position_embeddings=64))

    def recipe(length):
        first = TRAIN | {"model": model, "sequence_length": 128, "rope": {"factor": 4}}
        return Recipe.from_json(
            "test", {"a": {"train": first}, "b": {"train": TRAIN | {"model": "@a", "sequence_length": length}}}
        )

    assert plan_recipe(recipe(256), tmp_path / "out")["stages"]["b"]["action"] == "run"
    assert [run.old_context for run in all_runs(recipe(256)).values()] == [64, 256]
    for check in (all_runs, partial(plan_recipe, out=tmp_path / "out")):
        with pytest.raises(InputError, match="has 256 positions"):
            check(recipe(512))


def training_new_rows_after(stages):
    settings = TRAIN | {"model": "@a", "steps": None, "stages": [{"train": "new_rows", "steps": 1}]}
    return Recipe.from_json("test", stages | {"b": {"train": settings}})


def test_new_rows_with_no_expansion_before_them_are_refused_by_the_plan_and_the_dry_run(tmp_path):
    assert not read_new_token_ids(open_model(written(CASES["union"], tmp_path / "merged")))
    for check in (all_runs, partial(plan_recipe, out=tmp_path / "out")):
        with pytest.raises(InputError, match="new tokens, but the model has none"):
            check(training_new_rows_after(CASES["union"]))


def test_what_only_the_expanded_model_shows_is_refused_before_a_cluster_is_taken(tmp_path):
    stages = {"small": expand(special=["<y>"]), "donor": expand(special=["<x>", "<y>", "<z>"])}
    stages["a"] = expand("@small", transplant=True, donor="@donor")  # its new tokens are not one range of ids
    with pytest.raises(InputError, match="new tokens, but the model has none"):
        prepare_recipe(training_new_rows_after(stages), tmp_path)
    assert (tmp_path / "a/config.json").exists()


def test_the_work_before_a_cluster_is_done_again_after_an_expansion_is_deleted(tmp_path):
    recipe = training_new_rows_after({"a": expand(special=["<x>"])})
    for _ in range(2):
        prepare_recipe(recipe, tmp_path)
        assert (tmp_path / "b/tokens").is_dir()
        shutil.rmtree(tmp_path / "a")
