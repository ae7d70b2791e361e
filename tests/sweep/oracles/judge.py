"""Judges graft's outputs in transformers 5: judge.py CASES.json. Prints each case's fault, or null.

What a sound output gives is written to the case's `seen` file, for the judge in transformers 4.57.
"""

import json
import re
import sys
from functools import lru_cache
from pathlib import Path

import torch
from layer_replay import check_layers
from loading import IDS, TEXT, fault_of, is_close, load, load_tokenizer, logits, require, require_close
from tiny_configs import DEPTH

load_input = lru_cache(maxsize=4)(load)
load_input_tokenizer = lru_cache(maxsize=4)(load_tokenizer)


def judge(case):
    model, tokenizer = load(case["output"], spare=case.get("spare")), load_tokenizer(case["output"])
    ids = sample_ids(tokenizer)
    found = logits(model, ids)
    require(found.shape[-1] >= len(tokenizer), f"{found.shape[-1]} logits for {len(tokenizer)} tokens")
    seen = {"ids": ids, "logits": found, "encoded": tokenizer.encode(TEXT)}
    if base := case.get("base"):
        if fault := fault_of(logits, model, IDS, True):
            require(fault_of(logits, load_input(base), IDS, True), f"with a cache: {fault}")
        base_ids = sample_ids(load_input_tokenizer(base))
        seen |= {"base_ids": base_ids, "base_logits": logits(load_input(base), base_ids)}
    CHECKS[case["operation"]](case, model, tokenizer)
    torch.save(seen, case["seen"])


def sample_ids(tokenizer):
    return IDS + tokenizer.encode(TEXT)[-24:]


def check_expand(case, model, tokenizer):
    old, new = load_input_tokenizer(case["base"]).get_vocab(), tokenizer.get_vocab()
    require(old.items() <= new.items(), "old tokens changed their ids")
    new_ids = sorted(new[token] for token in new.keys() - old.keys())
    require(len(new_ids) == case["added"], f"{len(new_ids)} new tokens, not {case['added']}")
    require(set(new_ids) & set(tokenizer.encode(TEXT)), "the tokenizer uses no new token")
    require_close(logits(model)[:, : len(old)], logits(load_input(case["base"]))[:, : len(old)], "the old logits")
    require(logits(model, new_ids)[:, new_ids].abs().max() < 1e6, "new tokens cannot be predicted")


def check_chat_vector(case, model, tokenizer):
    require_same_tokenizer(tokenizer, case["trained"])
    base, chat = load_input(case["base"]).state_dict(), load(case["chat"]).state_dict()
    expected = load(case["trained"])
    sums = {name: value.clone() for name, value in expected.state_dict().items()}
    for name, value in sums.items():
        if torch.is_tensor(value) and value.is_floating_point():
            value[tuple(map(slice, base[name].shape))] += chat[name] - base[name]  # new tokens keep their own
    expected.load_state_dict(sums)
    require_same_model(model, expected, sample_ids(tokenizer))


def check_slice(case, model, tokenizer):
    require_same_tokenizer(tokenizer, case["base"])
    check_layers(load_input(case["base"]), model, DEPTH, case["order"])


def check_reshard(case, model, tokenizer):
    require_same_tokenizer(tokenizer, case["base"])
    require(len(list(Path(case["output"]).glob("*.safetensors"))) > 1, "there is one shard")
    require_same_model(model, load_input(case["base"]), IDS)


def check_like_an_input(case, model, tokenizer):
    """The inputs agree wherever both have a weight, so the result must score shared tokens as one of them does."""
    tokenizers = [load_input_tokenizer(folder) for folder in case["inputs"]]
    shared = sorted(set.intersection(*(set(each.get_vocab()) for each in [tokenizer, *tokenizers])))
    require(len(shared) >= 256, "the inputs' tokens are lost")
    lost = set(re.findall(r"<\|\w+\|>", tokenizer.chat_template or "")) - tokenizer.get_vocab().keys()
    require(not lost, f"the chat template needs {sorted(lost)}")

    def by_token(model, tokenizer):
        ids = tokenizer.convert_tokens_to_ids(shared)
        return logits(model, ids[::10])[:, ids]

    found = by_token(model, tokenizer)
    whole = [(folder, each) for folder, each in zip(case["inputs"], tokenizers, strict=True) if folder in case["whole"]]
    require(
        any(is_close(found, by_token(load_input(f, spare=case["spare"]), each)) for f, each in whole),
        "the logits are no input's",
    )


def require_same_tokenizer(tokenizer, folder):
    expected = load_input_tokenizer(folder)
    require(tokenizer.get_vocab() == expected.get_vocab(), "the vocabulary changed")
    require(tokenizer.encode(TEXT) == expected.encode(TEXT), "the tokenizer gives other ids")


def require_same_model(model, expected, ids):
    found = model.state_dict()
    for name, value in expected.state_dict().items():
        if not torch.equal(found[name], value):
            require_close(found[name], value, name)
    require_close(logits(model, ids), logits(expected, ids), "the logits")


CHECKS = {
    "expand": check_expand,
    "chat_vector": check_chat_vector,
    "slice": check_slice,
    "reshard": check_reshard,
    "fix": check_like_an_input,
}

if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    print(json.dumps([fault_of(judge, case) for case in cases]))
