"""What a run learns: optimizers, schedules, stages and bad steps."""

import json
from pathlib import Path

import numpy as np
import pytest

from graft.commands.eval import EvalConfig, evaluate
from graft.commands.expand import ExpandConfig, expand
from graft.core.errors import InputError
from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.lookup import open_model
from graft.models.params import param_table
from graft.models.tokenizer.new_tokens import read_new_token_ids
from graft.trainer.config import StageConfig, TrainConfig
from graft.trainer.data import Mixture
from graft.trainer.stages import plan_stages, trainable_params
from tests.support.outside import run_oracle
from tests.support.tiny import SAMPLE, load_tensors, tiny_model
from tests.support.training import losses, metrics, train_here, train_settings, weight_bytes

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def test_ten_adamw_steps_follow_torch(tiny, tmp_path, monkeypatch):
    """With short documents and two microbatches, so that packing and weighting by tokens are checked too."""
    words = json.loads((SAMPLE / "en.train.jsonl").read_bytes().splitlines()[0])["text"].split()
    lines = [json.dumps({"text": " ".join(words[i : i + 1 + i % 13])}) for i in range(150)]
    (tmp_path / "short.jsonl").write_text("\n".join(lines), encoding="utf-8")
    batches, read = [], Mixture.batch
    monkeypatch.setattr(Mixture, "batch", lambda self, numbers: batches.append(read(self, numbers)) or batches[-1])
    out = tmp_path / "out"
    train_here(tiny, out, steps=10, batch_size=4, gradient_accumulation=2, data=str(tmp_path / "short.jsonl"))

    parts = {part: np.stack([getattr(batch, part) for batch in batches]) for part in ("tokens", "targets", "segments")}
    assert len(np.unique((parts["targets"] >= 0).sum(-1))) > 2
    np.savez(tmp_path / "batches.npz", rates=[line["learning_rate"] for line in metrics(out)], **parts)
    oracle = Path(__file__).parent / "oracles" / "adamw.py"
    np.testing.assert_allclose(
        losses(out), run_oracle(oracle, tiny, tmp_path / "batches.npz", tmp_path / "torch"), atol=1e-4
    )
    ours = load_tensors(out / "model")
    for name, theirs in load_tensors(tmp_path / "torch").items():
        np.testing.assert_allclose(ours[name], theirs, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("name", ["adafactor", "muon"])
def test_other_optimizers_learn_and_resume(tiny, tmp_path, name):
    optimizer = {"name": name, "learning_rate": 0.02, "warmup_steps": 2, "z_loss": 1e-4, "final_rate_share": 1}
    train_here(tiny, tmp_path / "whole", steps=20, optimizer=optimizer, checkpoint={})
    assert losses(tmp_path / "whole")[-1] < losses(tmp_path / "whole")[0] - 0.7
    for steps in (10, 20):
        train_here(tiny, tmp_path / "halves", steps=steps, optimizer=optimizer, checkpoint={})
    assert losses(tmp_path / "halves") == losses(tmp_path / "whole")


def rates(**changes):
    (stage,) = plan_stages(TrainConfig(**train_settings("model", **changes)))
    return [stage.learning_rate(step) for step in stage.steps]


def test_schedules():
    optimizer = {"learning_rate": 1, "warmup_steps": 2}
    assert rates(steps=5, optimizer=optimizer) == pytest.approx([0.5, 1, 1, 0.55, 0.1])
    wsd = optimizer | {"schedule": "wsd", "decay_share": 0.5, "final_rate_share": 0}
    assert rates(steps=7, optimizer=wsd) == pytest.approx([0.5, 1, 1, 1, 1, 0.5, 0])
    assert len(rates(steps=None, tokens=8 * 32 * 3 + 1)) == 4


@pytest.fixture
def expanded(tmp_path):
    base = tiny_model(tmp_path / "base", dtype=np.float16)
    expand(
        ExpandConfig(model=str(base), corpus=[str(SAMPLE / "ko.train.jsonl")], add=50, init="mean"),
        tmp_path / "expanded",
    )
    return tmp_path / "expanded"


def changed_rows(before, after):
    old, new = load_tensors(before), load_tensors(after)
    moved = {name: (old[name] != new[name]).reshape(len(old[name]), -1).any(1) for name in old}
    return {name: set(np.flatnonzero(rows).tolist()) for name, rows in moved.items() if rows.any()}


def test_stages_train_only_what_they_name(expanded, tmp_path):
    stages = [{"steps": 3, "train": "new_head_rows"}, {"steps": 3, "train": ["new_input_rows"], "learning_rate": 0.1}]
    train_here(expanded, tmp_path / "out", steps=None, stages=stages, data=str(SAMPLE / "ko.train.jsonl"))
    new = set(read_new_token_ids(open_model(expanded)))
    assert changed_rows(expanded, tmp_path / "out" / "model") == {EMBEDDING: new, HEAD: new}
    assert [line["learning_rate"] for line in metrics(tmp_path / "out")] == [0.005, 0.01, 0.01, 0.05, 0.1, 0.1]

    # Back to the checkpoint in the first stage, whose optimizer state has another shape.
    first = losses(tmp_path / "out")
    for step in (4, 6):
        (tmp_path / "out" / "checkpoints" / str(step)).rename(tmp_path / str(step))
    (tmp_path / "out" / "model" / "config.json").unlink()
    train_here(expanded, tmp_path / "out", steps=None, stages=stages, data=str(SAMPLE / "ko.train.jsonl"))
    assert losses(tmp_path / "out") == first


def test_inner_layers_train_without_the_embeddings(tiny, tmp_path):
    train_here(tiny, tmp_path / "out", steps=None, stages=[{"steps": 2, "train": "layers"}])
    assert changed_rows(tiny, tmp_path / "out" / "model").keys() == load_tensors(tiny).keys() - {EMBEDDING, HEAD}


def test_only_the_chosen_layers_train_and_the_run_resumes_exactly(tmp_path):
    base = tiny_model(tmp_path / "base", num_hidden_layers=5)
    optimizer = {"learning_rate": 0.01, "warmup_steps": 1, "final_rate_share": 1}
    for out, steps in (("whole", 4), ("halves", 2), ("halves", 4)):
        stages = [{"steps": steps, "train": "layers", "layers": [0, [-2, 4]]}]
        train_here(base, tmp_path / out, steps=None, stages=stages, optimizer=optimizer)
    frozen = ("model.layers.1.", "model.layers.2.", EMBEDDING, HEAD)
    expected = {name for name in load_tensors(base) if not name.startswith(frozen)}
    assert changed_rows(base, tmp_path / "whole" / "model").keys() == expected
    assert weight_bytes(tmp_path / "halves") == weight_bytes(tmp_path / "whole")


@pytest.mark.parametrize(("layers", "trained"), [([1], {(0, 1, 2): [1]}), ([-1], {(3,): [0]})])
def test_layers_are_counted_over_all_stacks(layers, trained):
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    arch = read_architecture(ModelConfig({"model_type": "qwen3_5_text", "num_hidden_layers": 4, "layer_types": kinds}))
    chosen = trainable_params(["layers"], arch, None, [(layer, layer) for layer in layers])
    assert {param_table(arch)[name].layers: indices for name, indices in chosen.items() if indices} == trained


def test_two_numbers_that_could_be_a_range_of_layers_are_refused():
    with pytest.raises(ValueError, match=r"Write \[\[0, 7\]\] for a range"):
        StageConfig(steps=1, layers=[0, 7])


def test_new_tokens_learn_faster_by_the_scale_and_decay_as_the_rest(expanded, tmp_path):
    rate, decay, moves = 0.01, 0.5, {}
    before = {name: values.astype(np.float32) for name, values in load_tensors(expanded).items()}
    for scale in (1, 30):
        optimizer = {"learning_rate": rate, "warmup_steps": 1, "weight_decay": decay, "new_token_lr_scale": scale}
        settings = {"optimizer": optimizer, "data": str(SAMPLE / "ko.train.jsonl"), "out_dtype": "float32"}
        train_here(expanded, tmp_path / str(scale), steps=1, **settings)
        after = load_tensors(tmp_path / str(scale) / "model")
        moves[scale] = {name: after[name] - values * (1 - rate * decay) for name, values in before.items()}
    new = read_new_token_ids(open_model(expanded))
    for name, expected in moves[1].items():
        if name in (EMBEDDING, HEAD):
            assert np.abs(expected[new]).max() == pytest.approx(rate, rel=0.01)
            expected[new] *= 30
        np.testing.assert_allclose(moves[30][name], expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": None, "stages": [{"steps": 2, "train": "new_rows"}]}, "the model has none"),
        ({"optimizer": {"new_token_lr_scale": 10}}, "has no new tokens"),
        ({"steps": None, "stages": [{"steps": 2, "layers": [0, 1, 2]}]}, "holds 2, and the model has 2 layers"),
        ({"steps": None, "stages": [{"steps": 2, "layers": [[-1, 0]]}]}, r"holds \[-1, 0\]"),
    ],
)
def test_what_the_model_lacks_cannot_be_trained(tiny, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train_here(tiny, tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


def test_scores_during_a_run_are_those_of_eval(tiny, tmp_path):
    valid = {name: str(SAMPLE / f"{name}.valid.jsonl") for name in ("en", "ko")}
    train_here(tiny, tmp_path / "out", profile=True, valid=valid, evaluation={"every_steps": 4})
    lines = metrics(tmp_path / "out")
    assert [line["step"] for line in lines if "bits_per_byte/ko" in line] == [0, 4, 6]
    model = str(tmp_path / "out" / "model")
    scores = evaluate(EvalConfig(models=[model], text=valid, sequence_length=32, precision="float32"))
    for name, figures in scores["models"][0]["text"].items():
        assert lines[-1][f"bits_per_byte/{name}"] == pytest.approx(figures["bits_per_byte"], rel=1e-5)
    assert list((tmp_path / "out" / "profile").rglob("*.xplane.pb"))
