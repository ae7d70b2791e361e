"""Loads adapters with peft, and compares them with their models: adapters.py JOBS [BASE OUT MODEL].

JOBS maps names to [base, adapter, model]. Each result is None, or what is wrong.
With the other arguments, it also runs mergekit-extract-lora.
"""

import copy
import json
import sys
import warnings
from importlib.metadata import entry_points
from pathlib import Path

import peft

sys.path.insert(0, str(Path(__file__).parents[2] / "sweep" / "oracles"))
from loading import fault_of, load, logits, require, require_close

OWN_LOADER = ("llama", "gpt2")  # the types that are also tried with `load_adapter`


def check(base, adapter, model):
    base, model = load(base), load(model)
    size, expected = len(model.get_input_embeddings().weight), logits(model)
    if size != len(base.get_input_embeddings().weight):
        base.resize_token_embeddings(size, mean_resizing=False)
    elif base.config.model_type in OWN_LOADER:
        (plain := copy.deepcopy(base)).load_adapter(adapter)
        require_close(logits(plain), expected, "with transformers' own loader")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        adapted = peft.PeftModel.from_pretrained(base, adapter)
    require(not [each for each in caught if "missing adapter keys" in str(each.message)], "keys are missing")
    require_close(logits(adapted), expected, "with the adapter")
    require_close(logits(adapted.merge_and_unload()), expected, "merged")


if sys.argv[2:]:
    [command] = entry_points(group="console_scripts", name="mergekit-extract-lora")
    options = map("{}={}".format, ("--base-model", "--out-path", "--model"), sys.argv[2:])
    command.load()([*options, "--max-rank=24", "--quiet"], standalone_mode=False)
print(json.dumps({name: fault_of(check, *folders) for name, folders in json.loads(sys.argv[1]).items()}))
