"""`graft search`, on tiny models and on text that a known merge of them has written."""

import json
import math
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from graft.commands import search_goal
from graft.commands.eval import EvalConfig, evaluate
from graft.commands.search import SearchConfig, check, read_search, search
from graft.core.config import validate
from graft.core.errors import InputError
from graft.merge.config_files import read_merges
from graft.merge.engine.passes import Gather, Pass
from graft.merge.search.optimizer import rounds
from graft.merge.search.ranges import Range
from graft.merge.search.report import report_page
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.pipeline.commands import SearchCommand, command_from_json
from tests.merge.support import EMBEDDING, HEAD, PretendHosts, family, fine_tune, model_bytes, recipe, run, spoil
from tests.support.command import graft_json
from tests.support.tiny import tiny_config, tiny_model, tiny_tensors

PLANTED = {"a": 0.7, "b": 0.3}
LETTERS = "abcdefgh"
RANGE, ONES = {"min": 0, "max": 1}, {"parameters": {"weight": 1}}


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Models that predict letters with no regard to context, so that the best weights for a text are known.

    Their logits are linear in the weights. The text has the letters' frequencies of the merge with PLANTED.
    """
    folder = tmp_path_factory.mktemp("planted")
    options = {"num_hidden_layers": 1, "tie_word_embeddings": False}
    tensors = tiny_tensors(tiny_config(**options), 0)
    tensors = {name: np.ones_like(each) if each.ndim == 1 else 0 * each for name, each in tensors.items()}
    tensors[EMBEDDING] += 1
    tokenizer = load_tokenizer(open_model(tiny_model(folder / "any", **options)))
    ids = [token for [token] in tokenizer.encode(list(LETTERS))]
    logits = {"base": np.zeros(8), "a": np.repeat([2.0, 0], 4), "b": np.tile([3.0, 0], 4)}
    for name, values in logits.items():
        head = np.full_like(tensors[HEAD], -30)
        head[ids] = values[:, None]
        tiny_model(folder / name, tensors=tensors | {HEAD: head / head.shape[1]}, **options)
    chances = np.exp(sum(weight * logits[name] for name, weight in PLANTED.items()))
    letters = [letter for letter, chance in zip(LETTERS, chances, strict=True) for _ in range(round(6 * chance))]
    shuffler, documents = random.Random(0), []
    while len(documents) < 8:  # each has the same letters, and none of them join into a longer token
        order = []
        for letter in shuffler.sample(letters, len(letters)):
            places = range(len(order), -1, -1)
            joined = ("".join([*order[:at], letter, *order[at:]]) for at in places)
            order = list(next(text for text in joined if len(tokenizer.encode([text])[0]) == len(text)))
        documents.append({"text": "".join(order)})
    items = [{"context": "#" * (1 + i), "choices": ["h", "e"], "answer": 1} for i in range(4)]
    return SimpleNamespace(
        folder=folder, text=jsonl(folder / "text.jsonl", documents), task=jsonl(folder / "task.jsonl", items)
    )


def settings_for(planted, a, b=PLANTED["b"], **goal):
    models = [{"model": str(planted.folder / name), "parameters": {"weight": w}} for name, w in (("a", a), ("b", b))]
    merge = {"merge_method": "task_arithmetic", "base_model": str(planted.folder / "base"), "models": models}
    return merge | {"search": {"text": {"letters": planted.text}, "precision": "float32"} | goal}


def config_for(*arguments, **goal):
    return validate(SearchConfig, settings_for(*arguments, **goal), "the test")


@pytest.fixture(scope="module")
def searched(planted, tmp_path_factory):
    out = tmp_path_factory.mktemp("searched") / "out"
    return out, search(config_for(planted, {"min": 0, "max": 2}, tasks={"e": planted.task}, trials=16), out)


def test_it_finds_a_planted_weight_and_writes_that_merge(searched, planted, tmp_path):
    out, result = searched
    assert list(result["best"]["values"].values()) == [pytest.approx(PLANTED["a"], abs=0.04)]
    assert len(result["trials"]) == 16 and result["trials"][0]["values"] == {"models.0.parameters.weight": 1}
    run(yaml.safe_load((out / "best.yaml").read_text(encoding="utf-8")), tmp_path / "again")
    assert model_bytes(tmp_path / "again") == model_bytes(out / "model")
    scores = evaluate(EvalConfig(models=[out / "model", out / "best.yaml"], text=planted.text, precision="float32"))
    written, unwritten = (each["bits_per_byte"] for each in scores["models"])
    assert written == unwritten == pytest.approx(result["best"]["scores"]["letters"], rel=1e-5)
    assert {path.name for path in out.iterdir()} == {".graft", "best.yaml", "model", "report.html"}


def test_the_winner_is_compared_with_its_rivals_on_other_data(searched, planted):
    out, result = searched
    winner, *rivals = result["held_out"]
    assert [each["kind"] for each in rivals] == ["start", "mean", "input", "input", "input"]
    assert all(each["scores"]["letters"] > winner["scores"]["letters"] and each["difference"] > 0 for each in rivals)
    assert rivals[2]["scores"]["letters"] == pytest.approx(3, abs=1e-4), "the base knows only that there are 8 letters"
    assert winner["loss"] == pytest.approx((winner["scores"]["letters"] + 1 - winner["scores"]["e"]) / 2)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert page.count("<figure>") == 2 and "the plain mean" in page and str(planted.folder) not in page


@pytest.mark.parametrize("numbers", [1, 2])
def test_the_report_draws_any_trials_and_names_no_local_path(numbers):
    scores = {"/home/me/ko/valid.txt": 1.0}  # files of one name are known by their paths
    values = [dict.fromkeys("xy"[:numbers], x) for x in (-0.25, -0.5, 0.125, 0)]
    trials = [
        {"trial": i + 1, "values": values[i], "loss": loss, "scores": scores} for i, loss in enumerate([2, 1, 3, None])
    ]
    winner = {"model": "the winner", "kind": "best", "loss": 1, "scores": scores, "standard_error": None}
    result = {"best": trials[1], "trials": trials, "held_out": [winner], "metrics": dict.fromkeys(scores, "accuracy")}
    page = report_page("linear", result, {})
    lines = [list(map(float, re.split("[ ,]", points))) for points in re.findall('points="(.*?)"', page)]
    assert len(lines[0]) == 2 * 3 and all(0 <= place <= 100 for line in lines for place in line)
    assert (">-0.4<" in page) == (numbers == 1) and "ko/valid.txt" in page and "/home/me" not in page


def test_no_document_is_in_both_parts(planted, tmp_path):
    (lines := tmp_path / "one.txt").write_text("".join(f"line {i}\n" for i in range(40)), encoding="utf-8")
    for share in (0.01, 0.25, 0.5, 0.99):
        goal = search_goal.read_goal(config_for(planted, 1, text={"t": str(lines)}, held_out=share).search)
        ours, held = (goal._taken(goal.texts["t"], part) for part in ("search", "held_out"))
        assert ours and held and sorted(ours + held) == sorted(set(goal.texts["t"]))
        assert abs(len(held) - share * len(ours + held)) <= 1


def test_a_stopped_search_goes_on_with_the_same_trials_on_other_hosts(searched, planted, monkeypatch, tmp_path):
    config = config_for(planted, {"min": 0, "max": 2}, tasks={"e": planted.task}, trials=16)
    calls, measure = [], search_goal.Goal.measure

    def counted(*arguments):
        calls.append({path.name for path in tmp_path.rglob("*") if path.is_file()})
        if len(calls) == 10:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(search_goal.Goal, "measure", counted)
    with pytest.raises(KeyboardInterrupt):
        search(config, tmp_path / "out")
    result = search(config, tmp_path / "out", PretendHosts(3))
    assert result["trials"] == searched[1]["trials"] and result["held_out"] == searched[1]["held_out"]
    assert len(calls) == 16 + 6 + 1 and not any("safetensors" in name for names in calls for name in names)
    assert search(config, tmp_path / "out") == result and len(calls) == 23


def test_cma_es_finds_two_planted_weights(planted, tmp_path):
    config = config_for(planted, {"min": 0, "max": 2, "name": "a"}, {"min": -1, "max": 1, "name": "b"}, trials=70)
    assert search(config, tmp_path / "out")["best"]["values"] == pytest.approx(PLANTED, abs=0.1)


def test_the_grid_closes_in_on_any_single_minimum():
    shuffler = random.Random(0)
    for _ in range(50):
        low, width = shuffler.uniform(-5, 5), 10 ** shuffler.uniform(-3, 3)
        target = low + width * shuffler.choice([0, 1, shuffler.random(), shuffler.random()])
        optimizer, tried = rounds({"x": Range(min=low, max=low + width)}, 0, None), []
        with pytest.raises(StopIteration):
            values = next(optimizer)
            while len(tried) < 100:
                tried += [each["x"] for each in values]
                values = optimizer.send([abs(each["x"] - target) for each in values])
        assert len(set(tried)) == len(tried) and low <= min(tried) <= max(tried) <= low + width
        assert min(abs(x - target) for x in tried[:20]) < width / 100


@pytest.mark.parametrize(
    ("method", "parameters", "passes_per_trial"),
    [
        ("slerp", {"t": {"min": 0, "max": 1}}, 0),
        ("ties", {"weight": {"min": 0.1, "max": 1}, "density": 0.5, "normalize": False}, 0),
        ("ties", {"weight": 1, "density": {"min": 0.1, "max": 0.9}}, 1),
        ("dare_ties", {"weight": 1, "density": {"min": 0.1, "max": 0.9}}, 1),
    ],
)
def test_statistics_are_found_once_unless_they_depend_on_the_numbers(
    method, parameters, passes_per_trial, planted, monkeypatch, tmp_path
):
    base, [model] = family(tmp_path, 1, num_hidden_layers=1)
    settings = {"merge_method": method, "base_model": str(base), "models": [str(model)], "parameters": parameters}
    config = validate(SearchConfig, settings | {"search": {"text": planted.text, "trials": 4}}, "the test")
    gathered, over, seen = [0], Pass.over, {}

    def measure(goal, decoder, suite, part):
        values = decoder.model.weights.read(EMBEDDING)
        if part == "search":
            seen[decoder.model.settings.model_dump_json(exclude_unset=True)] = values
            gathered.append(0)
        return {"text": ([float(values.std())] * 2, [1, 1])}

    def counted(self, part):
        gathered[-1] += isinstance(self.step, Gather)
        return over(self, part)

    with monkeypatch.context() as patch:
        patch.setattr(search_goal.Goal, "measure", measure)
        patch.setattr(Pass, "over", counted)
        search(config, tmp_path / "out")
    assert gathered[0] > 0 and gathered[1:4] == [passes_per_trial] * 3
    for number, (text, values) in enumerate(seen.items()):
        run(json.loads(text), tmp_path / str(number))
        assert open_model(tmp_path / str(number)).weights.read(EMBEDDING).tobytes() == values.tobytes()


def test_a_trial_that_gives_no_model_is_passed_over_unless_it_is_the_first(planted, said, tmp_path):
    def linear(start):
        settings = settings_for(planted, {"min": -1, "max": 1, "start": start}, 1, trials=6)
        return validate(SearchConfig, settings | {"merge_method": "linear", "base_model": None}, "the test")

    trials = search(linear(1), tmp_path / "out")["trials"]
    assert [list(each["values"].values()) for each in trials if each["loss"] is None] == [[-1]]
    assert any("1 of 6 trials gave no model" in text and "sum to zero" in text for text in said)
    with pytest.raises(InputError, match="sum to zero"):
        search(linear(-1), tmp_path / "other")


def test_each_damaged_input_is_named(planted, tmp_path):
    base, models = family(tmp_path, 2)
    for seed, model in enumerate(models, start=1):
        fine_tune(model, seed, edit=spoil(EMBEDDING, np.nan))
    settings = recipe("task_arithmetic", base, models, weight={"min": 0, "max": 1})
    with pytest.raises(InputError, match=r"tune1: .* NaN.*tune2: .* NaN.*\n.*on_bad_donor"):
        search(SearchConfig(**settings, search={"text": planted.text}), tmp_path / "out")


def test_an_input_that_has_changed_stops_a_resumed_search(planted, monkeypatch, tmp_path):
    base, [model] = family(tmp_path, 1)
    settings = {"merge_method": "slerp", "base_model": str(base), "models": [str(model)]}
    settings |= {"parameters": {"t": {"min": 0, "max": 1}}, "search": {"text": planted.text}}
    results = iter([{"text": ([1.0], [1])}])
    monkeypatch.setattr(search_goal.Goal, "measure", lambda *_: next(results, None) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        search(validate(SearchConfig, settings, "the test"), tmp_path / "out")
    fine_tune(model, 5)
    with pytest.raises(InputError, match="tune1 has changed"):
        search(validate(SearchConfig, settings, "the test"), tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"models": ["a"], "parameters": {"weight": 1}}, "0 numbers to search"),
        ({"parameters": {"lambda": {"min": 1, "max": 0}}}, "`min` below `max`"),
        ({"parameters": {"lambda": {"min": 0, "mx": 1}}}, "Did you mean `max`"),
        ({"parameters": {"normalize": {"min": 0, "max": 1}}}, "is not a number"),
        ({"merge_method": "ties", "parameters": {"density": {"min": 0, "max": 2}}}, "from 0 to 1"),
        ({"models": [{"model": "a", "parameters": {"weight": 1}}], "parameters": {"weight": RANGE}}, "No tensor"),
        ({"base_model": "a", "models": [{"model": "a", "parameters": {"weight": RANGE}}, "b"]} | ONES, "No tensor"),
        ({"seed": {"min": 0, "max": 9}}, "only the numbers under `parameters`"),
        ({"parameters": {"lambda": [{"min": 0, "max": n, "name": "x"} for n in (1, 2)]}}, "named `x` differ"),
        ({"search": {"trials": 3}}, "at least one of `text`"),
        ({"search": {"text": "none.txt", "weights": {"ko": 2}}}, "Remove `ko`"),
        ({"search": {"lm_eval": "wikitext", "metrics": {"wikitext": "word_perplexity"}}}, "a negative weight"),
        ({"search": {"text": "none.txt"}}, "none.txt"),
    ],
)
def test_mistakes_are_refused_before_any_work(change, message, planted, monkeypatch):
    monkeypatch.chdir(planted.folder)
    with pytest.raises(InputError, match=message):
        check(validate(SearchConfig, settings_for(planted, {"min": 0, "max": 1}) | change, "the test"))


def test_a_stored_command_keeps_its_ranges_and_graft_merge_points_to_search(planted, tmp_path):
    command = SearchCommand(config_for(planted, [{"filter": "mlp", "value": [{"min": 0, "max": 1}, 2]}, {"value": 1}]))
    assert command_from_json(json.loads(json.dumps(command.to_json()))) == command
    [name] = command.config.numbers
    assert command.config.merge_at({name: 0.1}).models[0].parameters["weight"][0]["value"] == [0.1, 2]
    with pytest.raises(InputError, match="graft search"):
        read_merges(jsonl(tmp_path / "s.yaml", [settings_for(planted, {"min": 0, "max": 1})]))


@pytest.mark.parametrize(
    ("genome", "numbers"),
    [
        ({"merge_method": "linear"}, 2),
        ({"merge_method": "ties", "layer_granularity": 1, "filters": ["mlp"], "normalize": False}, 2 * 2 * 2 * 2),
        ({"merge_method": "task_arithmetic", "layer_granularity": 1, "smooth": True}, 2 * 2),
        ({"merge_method": "slerp", "layer_granularity": 1, "base_model": None}, 2),
    ],
)
def test_a_genome_of_mergekit_evolve_becomes_ranges(genome, numbers, planted, tmp_path):
    base, models = family(tmp_path, 2, num_hidden_layers=2)
    genome = {"models": list(map(str, models)), "base_model": str(base)} | genome
    config = read_search(jsonl(tmp_path / "e.yaml", [{"genome": genome, "search": {"text": planted.text}}]))
    check(config)
    assert len(config.numbers) == numbers and config.search.trials == 100


def test_a_genome_keeps_evolves_defaults_and_its_tasks_beside_an_added_text(tmp_path):
    evolve = {"genome": {"merge_method": "dare_ties", "base_model": "base", "models": ["a"]}}
    evolve["tasks"] = [{"name": "piqa", "weight": 3, "metric": "acc_norm,none"}]
    overrides = ["search.text=ko.txt", "search.weights.text=2"]
    config = read_search(jsonl(tmp_path / "e.yaml", [evolve]), overrides)
    assert config.parameters == {"normalize": True} and config.search.weights == {"piqa": 3, "text": 2}


def test_mergekit_evolves_tasks_are_scored_by_lm_eval(planted, tmp_path):
    task = {"task": "letter_e", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": planted.task}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "context", "target_delimiter": ""}
    task |= {"doc_to_choice": "choices", "doc_to_target": "answer", "metric_list": [{"metric": "acc_norm"}]}
    task["dataset_kwargs"]["cache_dir"] = str(tmp_path / "cache")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "e.yaml").write_text(yaml.safe_dump(task), encoding="utf-8")
    genome = {"merge_method": "task_arithmetic", "base_model": str(planted.folder / "base")}
    genome |= {"models": [str(planted.folder / "b")], "allow_negative_weights": True}
    evolve = {
        "genome": genome,
        "tasks": [{"name": "letter_e", "metric": "acc_norm,none"}],
        "apply_chat_template": False,
    }
    overrides = ["search.trials=3", f"search.lm_eval_folder={tmp_path / 'tasks'}"]
    result = search(read_search(jsonl(tmp_path / "e.yaml", [evolve]), overrides), tmp_path / "out")
    assert [(*each["values"].values(), each["loss"]) for each in result["trials"]] == [(1, 0), (0, 1), (-1, 1)]


def test_a_recipe_searches_on_ray_workers_and_later_stages_read_the_winner(planted, tmp_path):
    stages = {"found": {"search": settings_for(planted, {"min": 0, "max": 2}, trials=7)}}
    stages["scores"] = {"eval": {"models": ["@found"], "text": planted.text, "precision": "float32"}}
    recipe = jsonl(tmp_path / "recipe.yaml", [{"stages": stages}])
    run = graft_json("run", recipe, "-o", tmp_path / "run", "--hosts", 2)
    result, said = run["stages"], run["verdict"]["details"][-1]
    assert said.startswith("@found chose models.") and " = 0.667 in trial " in said
    assert said in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    best, [scored] = result["found"]["result"]["best"], result["scores"]["result"]["models"]
    assert list(best["values"].values()) == [0.667] and math.isclose(
        scored["bits_per_byte"], best["loss"], rel_tol=1e-5
    )
