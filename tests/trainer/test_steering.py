"""Amendments, stages with their own data, branches, averages and sweeps, on real tiny runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from graft.commands import merge
from graft.commands.average import AverageConfig, average, checkpoint_weights
from graft.commands.branch import BranchConfig, branch
from graft.commands.export import ExportConfig, export
from graft.commands.train import TrainConfig, preflight, train
from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS
from graft.core.output import read_record
from graft.core.storage import locate
from graft.launch.control.job import Job
from graft.launch.control.move_files import needed_by
from graft.pipeline.commands import RunCommand, TrainCommand
from graft.pipeline.recipes import Recipe
from graft.pipeline.run import plan_recipe, run_recipe
from graft.trainer.data import Mixture
from graft.trainer.holds import held_steps, hold_steps
from graft.trainer.hooks import LogMetrics
from graft.trainer.resume import RunHistory
from graft.weights.training import saved_steps
from tests.support.command import graft, graft_json
from tests.support.outside import run_oracle
from tests.support.tiny import SAMPLE, load_tensors, tiny_model, write_yaml
from tests.support.training import flip_a_bit, metrics, train_settings, weight_bytes

EN, KO, FI = (str(SAMPLE / f"{language}.train.jsonl") for language in ("en", "ko", "fi"))
VALID = {"en": str(SAMPLE / "en.valid.jsonl")}
OPTIMIZER = {"learning_rate": 0.01, "warmup_steps": 2, "schedule": "constant"}
PARENT = {"data": [EN, KO], "steps": 8, "optimizer": OPTIMIZER, "checkpoint": {"every_steps": 2, "keep": 9}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("base"))


def config(base, **changes):
    return TrainConfig(**train_settings(base, **PARENT | changes))


@pytest.fixture(scope="module")
def parent(base, tmp_path_factory):
    train(config(base), out := tmp_path_factory.mktemp("parent") / "run")
    return out


def stopped(parent, out, step=4):
    """A copy of the parent, as it was when it had saved this step."""
    shutil.copytree(parent, out, ignore=lambda folder, names: ["model"] if Path(folder) == parent else [])
    for later in range(step + 2, 9, 2):
        shutil.rmtree(out / "checkpoints" / str(later))
    record = json.loads((out / ".graft" / "job.json").read_bytes())
    del record["result"], record["finish_id"]
    (out / ".graft" / "job.json").write_text(json.dumps(record), encoding="utf-8")
    return out


def kill_at(monkeypatch, step, arm=""):
    log = LogMetrics.__call__

    def dying(self, now, state, line):
        if now == step and arm in str(self.log.out):
            monkeypatch.setattr(LogMetrics, "__call__", log)
            raise SystemExit
        log(self, now, state, line)

    monkeypatch.setattr(LogMetrics, "__call__", dying)


def column(out, key):
    return [line.get(key) for line in metrics(out) if line["step"]]


@pytest.fixture
def batches(monkeypatch):
    """The tokens of each batch that is read."""
    read, batch = [], Mixture.batch
    monkeypatch.setattr(Mixture, "batch", lambda self, numbers: read.append(batch(self, numbers)) or read[-1])
    return read


AMENDED = {"data": [{"path": KO, "weight": 3}, FI], "optimizer": OPTIMIZER | {"learning_rate": 0.004}, "steps": 9}


def test_an_amended_run_that_is_killed_or_loses_a_checkpoint_equals_one_that_is_not(
    base, parent, tmp_path, monkeypatch
):
    whole, killed = (stopped(parent, tmp_path / name) for name in ("whole", "killed"))
    with pytest.raises(InputError, match=r"(?s)learning_rate: 0.01 -> 0.004.*add `--amend`"):
        train(config(base, **AMENDED), whole)
    train(config(base, **AMENDED), whole, amend=True)
    assert column(whole, "learning_rate")[2:] == [0.01] * 2 + [0.004] * 5
    assert column(whole, "loss")[:4] == column(parent, "loss")[:4]
    assert [
        None not in (en, fi) for en, fi in zip(*(column(whole, f"loss/{n}.train") for n in ("en", "fi")), strict=True)
    ] == [False] * 9
    [amendment] = read_record(locate(whole))["remembered"]["amendments"]
    assert amendment["step"] == 4 and "steps: 8 -> 9" in amendment["changes"]

    kill_at(monkeypatch, 5)
    with pytest.raises(SystemExit):
        train(config(base, **AMENDED), killed, amend=True)
    flip_a_bit(killed / "checkpoints" / "4")  # so that steps 3 and 4 are taken again, as they were
    train(config(base, **AMENDED), killed)
    assert weight_bytes(killed) == weight_bytes(whole) and column(killed, "loss") == column(whole, "loss")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"steps": 3}, "has taken 4 steps already"),
        ({"steps": None, "stages": [{"train": "head", "steps": 8}]}, "what it trains cannot change"),
        ({"seed": 1}, "changes only the schedule"),
    ],
)
def test_an_amendment_cannot_change_the_past(base, parent, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        preflight(config(base, **changes), stopped(parent, tmp_path / "run"), amend=True)


def test_an_added_stage_has_its_own_data_and_shape_and_equals_one_that_was_planned(base, parent, tmp_path, batches):
    second = {"epochs": 0.02, "data": KO, "sequence_length": 16, "batch_size": 4}
    staged = {"steps": None, "stages": [{"steps": 8}, second], "checkpoint": {"keep": 1, "keep_every_steps": 5}}
    amended = Path(shutil.copytree(parent, tmp_path / "amended"))
    result = train(config(base, **staged), amended, amend=True)
    assert {batch.tokens.shape for batch in batches} == {(4, 16)}
    assert result["tokens"] == 8 * 256 + len(batches) * 64 == column(amended, "tokens")[-1]
    train(config(base, **staged), planned := tmp_path / "planned")
    assert weight_bytes(planned) == weight_bytes(amended) != weight_bytes(parent)
    assert (
        saved_steps(locate(planned / "checkpoints")) == sorted({*range(5, result["steps"], 5), result["steps"]})[::-1]
    )


def test_each_sources_loss_is_that_of_its_sequences(base, tmp_path, batches):
    still = {"learning_rate": 1e-15, "warmup_steps": 0}
    for name, data in {"both": [EN, KO], "en": [EN]}.items():
        train(config(base, data=data, steps=1, optimizer=still, batch_size=4 * len(data), valid=VALID), tmp_path / name)
    start, step = metrics(tmp_path / "both")
    assert step["loss/en.train"] == pytest.approx(metrics(tmp_path / "en")[1]["loss"], rel=1e-6)
    assert step["loss/ko.train"] != pytest.approx(step["loss/en.train"], rel=1e-4)
    assert start["step"] == 0 and start["bits_per_byte/en"] == pytest.approx(step["bits_per_byte/en"])
    assert start["time"] < step["time"] and step["tokens"] == 256
    shown = graft_json("status", tmp_path / "both")
    assert shown["scores"] == {"step": 1, "bits_per_byte/en": step["bits_per_byte/en"]}
    assert shown["tokens_per_second"] == step["tokens_per_second"]


def test_a_branch_with_no_change_equals_its_parent_also_from_an_export(parent, tmp_path):
    branch(BranchConfig(model=parent / "checkpoints" / "4"), tmp_path / "same")
    assert weight_bytes(tmp_path / "same") == weight_bytes(parent) and not (tmp_path / "same" / "tokens").exists()
    assert read_record(locate(tmp_path / "same"))["remembered"]["parent"] == {"run": str(parent), "step": 4}

    export(
        ExportConfig(model=str(parent / "checkpoints" / "4"), format="hf", optimizer=True), sent := tmp_path / "sent"
    )
    copy = shutil.copy(KO, tmp_path / "korean.jsonl")
    for given, cause in [
        ({}, "--set data.0.path=PATH --set data.1"),
        ({"data.0.path": EN, "data.1.path": FI}, "other text"),
    ]:
        with pytest.raises(InputError, match=cause):
            branch(BranchConfig(model=sent, set=given), tmp_path / "taken")
    branch(BranchConfig(model=sent, set={"data.0.path": EN, "data.1.path": str(copy)}), tmp_path / "taken")
    assert weight_bytes(tmp_path / "taken") == weight_bytes(parent)


def test_a_cooldown_equals_a_run_that_had_that_decay_and_which_keeps_the_step_before_it(base, parent, tmp_path):
    result = graft_json("branch", parent / "checkpoints" / "6", tmp_path / "cooled", "--cooldown", 4)
    assert result["steps"] == 10
    assert column(tmp_path / "cooled", "learning_rate") == pytest.approx([0.0075, 0.005, 0.0025, 0])
    decay = OPTIMIZER | {"schedule": "wsd", "final_rate_share": 0, "decay_share": 4 / 7}
    train(config(base, steps=10, optimizer=decay, checkpoint={"keep": 1}), tmp_path / "planned")
    assert weight_bytes(tmp_path / "cooled") == weight_bytes(tmp_path / "planned")
    assert saved_steps(locate(tmp_path / "planned" / "checkpoints")) == [10, 6]
    assert "leaves no step" in graft("branch", parent / "checkpoints" / "8", tmp_path / "none", code=2).stderr


def test_a_branch_keeps_the_mix_of_epochs_and_needs_its_checkpoint_only_to_begin(base, tmp_path):
    train(config(base, data=[EN, VALID["en"]], steps=None, epochs=0.1), run := tmp_path / "run")
    with pytest.raises(InputError, match="changes the mix"):
        preflight(config(base, data=[EN, VALID["en"]], steps=99), run)
    cooled = BranchConfig(model=run / "checkpoints" / "2", cooldown=1)
    result = branch(cooled, tmp_path / "cooled")
    assert RunHistory(locate(tmp_path / "cooled")).run_state.mix == RunHistory(locate(run)).run_state.mix
    shutil.rmtree(run / "checkpoints" / "2")
    assert branch(cooled, tmp_path / "cooled") == result
    for other in (BranchConfig(model=cooled.model, cooldown=9), BranchConfig(model=run / "typo", cooldown=1)):
        with pytest.raises(InputError):
            branch(other, tmp_path / "cooled")


def test_a_launched_job_keeps_amend_and_a_branchs_texts(base):
    stages = {
        "a": {"train": train_settings(base)},
        "b": {"branch": {"model": "@a:2", "set": {"data": [{"path": "x"}]}}},
    }
    recipe = Recipe.from_json("run", stages)
    for plain, amending in [
        (TrainCommand(config(base)), TrainCommand(config(base), amend=True)),
        (RunCommand(recipe), RunCommand(recipe.amending())),
    ]:
        assert Job.from_record(Job(amending, "out").to_record()).command.to_json()["amend"]
        assert Job(amending, "out").digest(None) == Job(plain, "out").digest(None)
    assert recipe.map_inputs(text=str.upper).stages["b"].config.set == {"data": [{"path": "X"}]}


@pytest.mark.parametrize("kind", ["equal", "decay"])
def test_an_average_is_torchs(parent, tmp_path, kind):
    result = average(AverageConfig(run=parent, last=3, weights=kind), tmp_path / "mean")
    assert result["steps"] == [4, 6, 8] and not held_steps(locate(parent))
    for step in result["steps"]:
        export(ExportConfig(model=str(parent / "checkpoints" / str(step)), format="hf"), tmp_path / str(step))
    first, second, third = (load_tensors(tmp_path / str(step)) for step in result["steps"])
    # The decay scales each stretch of updates by 1 - sqrt(t) at its middle.
    scales = (2 / 3, 1 / 3) if kind == "equal" else (1 - 0.25**0.5, 1 - 0.75**0.5)
    for name, mean in load_tensors(tmp_path / "mean").items():
        expected = first[name] + scales[0] * (second[name] - first[name]) + scales[1] * (third[name] - second[name])
        np.testing.assert_allclose(mean, expected, atol=1e-6)
    if kind == "equal":
        folders = [str(tmp_path / name) for name in ("4", "6", "8", "mean")]
        assert run_oracle(Path(__file__).parent / "oracles" / "mean.py", *folders) < 1e-6


def test_checkpoints_that_are_being_averaged_are_not_pruned_and_a_resumed_average_keeps_them(
    base, parent, tmp_path, monkeypatch
):
    run, write = stopped(parent, tmp_path / "run"), merge._write

    def run_on_and_die(*_):
        train(config(base, checkpoint={"every_steps": 2, "keep": 1}), run)
        monkeypatch.setattr(merge, "mark_complete", lambda *_: exit())
        write(*_)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(merge, "_write", run_on_and_die)
        average(AverageConfig(run=run, last=2), tmp_path / "mean")
    monkeypatch.undo()
    assert saved_steps(locate(run / "checkpoints")) == [8, 4, 2]
    assert average(AverageConfig(run=run, last=2), tmp_path / "mean")["steps"] == [2, 4]
    monkeypatch.setattr("graft.trainer.holds.HOLD_SECONDS", -1)
    hold_steps(locate(run), "killed long ago", [2])
    assert not held_steps(locate(run))
    with pytest.raises(InputError, match="has 3 of the 5 checkpoints"):
        average(AverageConfig(run=run, last=5), tmp_path / "other")


def test_weights_sum_to_one_for_uneven_steps():
    weights = checkpoint_weights([10, 11, 40, 100], "decay")
    assert sum(weights) == pytest.approx(1) and min(weights) > 0


def test_a_sweep_outlives_an_absurd_rate_and_a_kill_and_later_stages_get_its_best_arm(base, tmp_path, monkeypatch):
    rates = {"optimizer.learning_rate": [1e-5, 100, 0.01]}
    trained = train_settings(base, **PARENT | {"data": EN, "checkpoint": {"every_steps": 2, "keep": 1}})
    stages = {
        "swept": {"train": trained | {"valid": VALID, "sweep": rates}},
        "cooled": {"branch": {"model": "@swept:3", "cooldown": 2}},
        "mean": {"average": {"run": "@swept", "last": 2}},
    }
    recipe, out = Recipe.from_json("run", stages), tmp_path / "run"
    kill_at(monkeypatch, 7, arm="=0.01")
    with pytest.raises(SystemExit):
        run_recipe(recipe, out, THIS_PROCESS)
    done = graft("run", write_yaml(tmp_path / "run.yaml", {"stages": stages}), "-o", out, "--json")
    results = {name: stage["result"] for name, stage in json.loads(done.stdout)["stages"].items()}
    swept, best = results["swept"], out / "swept" / "arms" / "learning_rate=0.01"
    assert swept["best"] == best.name and [arm["diverged"] for arm in swept["arms"].values()] == [False, True, False]
    assert "Arm learning_rate=100" not in done.stderr and len(list(out.rglob("tokens"))) == 1
    train(TrainConfig(**trained), tmp_path / "alone")
    assert weight_bytes(out / "swept") == weight_bytes(best) == weight_bytes(tmp_path / "alone")
    assert column(out / "cooled", "step") == [4, 5] and column(out / "cooled", "loss")[0] == column(best, "loss")[3]
    assert results["mean"]["steps"] == [6, 8]
    assert {stage["action"] for stage in plan_recipe(recipe, out)["stages"].values()} == {"skip"}
    is_moved = needed_by(locate(out))
    assert all(is_moved(f"swept/arms/{best.name}/checkpoints/{step}/manifest.json") for step in (3, 6, 8))
    stages["swept"]["train"]["valid"] = {"en": KO}
    with pytest.raises(InputError, match="were scored with other settings"):
        plan_recipe(Recipe.from_json("run", stages), out)
    assert "learning_rate=100" in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"sweep": {"seed": [1, 2]}}, None, "chooses by held-out text"),
        ({"sweep": {"optimizer.lr": [1]}, "valid": VALID}, None, "Use `learning_rate`"),
        ({"sweep": {"model": ["a"]}, "valid": VALID}, None, "cannot vary `model`"),
        ({}, {"branch": {"model": "@a:9"}}, "has no step 9"),
        ({}, {"branch": {"model": "@a"}}, "Name a step"),
        ({}, {"branch": {"model": "@a:2", "set": {"stepz": 1}}}, "Did you mean `steps`"),
        ({}, {"branch": {"model": "@a:2", "set": {"data": "absent.txt"}}}, "absent.txt does not exist"),
        ({}, {"branch": {"model": "@a:2", "set": {"optimizer.name": "muon"}}}, "its parent's optimizer"),
        ({}, {"branch": {"model": "@a:8"}}, "leaves no step"),
        ({}, {"train": {"model": "@a:2", "data": EN, "steps": 9}}, "Set `restart: true`"),
        ({}, {"average": {"run": "@a", "last": 5}}, "may save fewer than 5"),
    ],
)
def test_a_recipe_is_refused_before_its_first_step(base, tmp_path, first, second, cause):
    stages = {"a": {"train": train_settings(base, **PARENT | first)}} | ({"b": second} if second else {})
    with pytest.raises(InputError, match=cause):
        plan_recipe(Recipe.from_json("run", stages), tmp_path / "run")
