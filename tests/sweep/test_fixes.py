"""Whenever an error suggests a setting, applying it gives a sound result or another refusal."""

from random import Random

import pytest

from graft.commands.merge import MergeConfig, merge
from tests.support.tiny import write_yaml
from tests.sweep import mismatches
from tests.sweep.fixes import suggested_settings
from tests.sweep.mismatches import (
    EMBEDDING,
    HEAD,
    MISMATCHES,
    SPARE_TENSORS,
    TENSOR_CHANGES,
    VOCABULARY_CHANGES,
    Folder,
)
from tests.sweep.models import build_models
from tests.sweep.results import Result, judge

SEED = 13
NUM_COMBINED = 6  # pairs that differ in their vocabularies as well


def mismatched_pairs(models, root, random):
    """Yields a name, two models, and those of them that are whole."""
    plans = [(model_type, [change]) for model_type, changes in MISMATCHES.items() for change in changes]
    combined = random.sample(TENSOR_CHANGES, NUM_COMBINED)
    plans += [("llama", [random.choice(VOCABULARY_CHANGES), change]) for change in combined]
    for model_type, changes in plans:
        name = "-".join([model_type, *(change.__name__ for change in changes)])
        original = models / model_type / "base"
        pair = {"plain": Folder.read(original), "changed": Folder.read(original)}
        if mismatches.tie_head in changes:
            pair["plain"].tensors[HEAD] = pair["plain"].tensors[EMBEDDING].copy()
        for change in changes:
            change(pair["changed"], random)
        paths = {role: model.write(root / name / role, original) for role, model in pair.items()}
        yield name, list(paths.values()), [paths[role] for role, model in pair.items() if model.is_whole]


def follow_fixes(name, settings, facts, folder):
    """Merges, and after each refusal merges again with each setting that it suggests. Yields every attempt."""
    folder.mkdir()
    attempts = [{}]
    for number, applied in enumerate(attempts):
        write_yaml(folder / f"{number}.yaml", settings | applied)
        result = Result(f"{name} with {applied}", "fix", folder / str(number), facts)
        yield applied, result.run(merge, MergeConfig(**settings | applied))
        for error in result.errors:
            for change in suggested_settings(error.mend):
                if applied | change not in attempts:
                    attempts.append(applied | change)


@pytest.fixture(scope="module")
def attempts(tmp_path_factory):
    models, unbuilt = build_models(list(MISMATCHES))
    assert not unbuilt
    root, found = tmp_path_factory.mktemp("fixes"), []
    for name, pair, whole in mismatched_pairs(models, root, Random(SEED)):
        for first, inputs in (("plain", pair), ("changed", pair[::-1])):
            settings = {"merge_method": "linear", "models": inputs, "parameters": {"weight": 1}}
            facts = {"inputs": inputs, "whole": whole, "spare": SPARE_TENSORS}
            found += follow_fixes(f"{name}, {first} first", settings, facts, root / name / f"{first}-first")
    judge([result for _, result in found], root)
    return found


def test_no_fix_leads_to_a_wrong_model(attempts):
    wrong = [f"{result.name}: {result.cause} ({result.output})" for _, result in attempts if result.verdict == "wrong"]
    assert not wrong, "\n".join(wrong)


def test_fixes_lead_to_sound_models(attempts):
    helpful = {key for applied, result in attempts if result.verdict == "sound" for key in applied}
    assert {"on_bad_donor", "tokenizer", "unshared_tensors"} <= helpful


@pytest.mark.parametrize(
    ("fix", "expected"),
    [
        ("Set `unshared_tensors` to keep or drop.", [{"unshared_tensors": "keep"}, {"unshared_tensors": "drop"}]),
        ("Add these lines:\n    tokenizer:\n      source: union", [{"tokenizer": {"source": "union"}}]),
        ("Add `on_bad_donor: skip` and run again.", [{"on_bad_donor": "skip"}]),
        ("Set `tokenizer.source` to /models/a.", [{"tokenizer": {"source": "/models/a"}}]),
        ("Pass --allow-token-clash.", [{"allow_token_clash": True}]),
        ("Merge models of one size.", []),
    ],
)
def test_fixes_are_read_as_a_user_would(fix, expected):
    assert suggested_settings(fix) == expected
