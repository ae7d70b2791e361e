"""The table of family against command in docs/families.md, tried on a tiny model of each type.

expand, train and eval make only their checks, since each would compile the model. GRAFT_EXHAUSTIVE=1 runs them.
"""

import math
import re
from functools import partial

import pytest

from graft.commands import eval as eval_command
from graft.commands import expand, train
from graft.commands.plan import plan
from graft.core.errors import InputError
from graft.models.families import FAMILIES, WRAPPERS
from tests.export.support import ENGLISH, exported, gguf_keys
from tests.merge.support import average, run
from tests.support import llama_cpp
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.families import tiny_family, tiny_family_wrapper
from tests.support.multimodal import tiny_wrapper
from tests.support.outside import ROOT
from tests.support.tiny import SAMPLE, load_tensors, read_json, tiny_model, write_json
from tests.support.training import losses, train_settings
from tests.trainer.cases import CASES, WRAPPER_CASES

OTHER_TYPE = "glm4"
# Some cases have settings that no published model has, and that llama.cpp cannot compute.
AS_PUBLISHED = {
    "gpt_oss": {"swiglu_limit": 7.0},
    "smollm3": {"no_rope_layer_interval": 4},
    "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 2},
}


def read_table():
    """Returns each row's cells by command, for each (decoder's type, wrapper's type or None) that the row names."""
    lines = (ROOT / "docs" / "families.md").read_text(encoding="utf-8").partition("\n## ")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    return {
        (row[1].strip("`"), wrapper): {name: cell.strip("`") for name, cell in zip(header[3:], row[3:], strict=True)}
        for row in rows
        for wrapper in [None, *re.findall(r"`(\w+)`", row[2])]
    }


TABLE = read_table()


def tiny(folder, model_type, wrapper, seed):
    if model_type == OTHER_TYPE:
        return tiny_model(folder, seed, model_type=model_type, architectures=["Glm4ForCausalLM"])
    changes = AS_PUBLISHED.get(model_type, {})
    if not wrapper:
        return tiny_family(folder, next(name for name in CASES if CASES[name][0] == model_type), seed, **changes)
    if wrapper not in WRAPPER_CASES or CASES[WRAPPER_CASES[wrapper][0]][0] != model_type:
        return tiny_wrapper(folder, wrapper, seed)
    config = read_json(tiny_family_wrapper(folder, wrapper, seed) / "config.json")
    write_json(folder / "config.json", config | {"text_config": config["text_config"] | changes})
    return folder


def train_config(model):
    return train.TrainConfig(**train_settings(model, steps=4, checkpoint={}))


def try_expand(model, out):
    config = expand.ExpandConfig(model=str(model), corpus=str(SAMPLE / "ko.valid.jsonl"), add=16)
    try:
        expand.check(config.model_copy(update={"init": "calibrated"}))
        init = "calibrated"
    except InputError:
        init = "mean"
    if EXHAUSTIVE or init == "mean":
        short = {"init_tokens": 1024} if init == "calibrated" else {}
        assert expand.expand(config.model_copy(update=short), out)["init"] == init
        assert init == "mean" or try_gguf(out, out.with_name("expanded-gguf"))
    return "yes" if init == "calibrated" else init


def try_train(model, out):
    train.check(train_config(model))
    if EXHAUSTIVE:
        train.train(train_config(model), out)
        assert len(losses(out)) == 4 and load_tensors(out / "model").keys() == load_tensors(model).keys()
        assert try_gguf(out / "model", out.with_name("trained-gguf"))
    return "yes"


def try_eval(model, out):
    config = eval_command.EvalConfig(models=[str(model)], text=str(SAMPLE / "en.valid.jsonl"), sequence_length=64)
    eval_command.check(config)
    if EXHAUSTIVE:
        assert 0 < eval_command.evaluate(config)["models"][0]["text"]["text"]["bits_per_byte"] < 16
    return "yes"


def try_plan(model, out):
    result = plan(train_config(model), "v5e-8")
    assert result["fits"] and 0 < result["active_parameters"] <= result["parameters"]
    return "yes"


def try_merge(other, model, out):
    run(average(model, other), out)
    ours, theirs, merged = map(load_tensors, (model, other, out))
    assert merged.keys() == ours.keys()
    for name, values in merged.items():
        assert values == pytest.approx((ours[name] + theirs[name]) / 2, abs=1e-6), name
    return "yes"


def try_gguf(model, out):
    exported(model, file := out.with_suffix(".gguf"))
    assert math.isfinite(llama_cpp.perplexity(file, ENGLISH, 32))
    return gguf_keys(file)["general.architecture"]


def test_the_table_lists_every_type():
    assert {model_type for model_type, _ in TABLE} == {*FAMILIES, OTHER_TYPE}
    assert {wrapper for _, wrapper in TABLE} == {*WRAPPERS, None}


@pytest.mark.parametrize(("model_type", "wrapper"), TABLE)
def test_each_command_does_what_the_table_says(model_type, wrapper, tmp_path):
    model, other = (tiny(tmp_path / f"model-{seed}", model_type, wrapper, seed) for seed in (0, 1))
    commands = {"expand": try_expand, "train": try_train, "eval": try_eval, "plan": try_plan}
    commands |= {"merge": partial(try_merge, other), "GGUF": try_gguf}
    assert list(commands) == list(TABLE[model_type, wrapper])
    for name, stated in TABLE[model_type, wrapper].items():
        if stated == "no":
            with pytest.raises(InputError, match=model_type):
                commands[name](model, tmp_path / name)
        else:
            assert commands[name](model, tmp_path / name) == stated
