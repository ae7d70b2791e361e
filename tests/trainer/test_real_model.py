"""SmolLM2-135M-Instruct against transformers."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax
from upath import UPath

from graft.commands.eval import EvalConfig, evaluate
from graft.models.card import Card
from graft.trainer.model_io import copy_carried, write_model
from tests.support.outside import SMOL_INSTRUCT, cached_model, run_oracle
from tests.support.training import decoder_logits, load_decoder, one_device, single_documents

TEXT = "In 1446 King Sejong published Hangul.\n\n한글은 스물네 개의 글자로 이루어져 있다."
PROMPT = "What is the capital of France?"


def test_logits_export_score_and_answer_match_transformers(tmp_path):
    decoder, params = load_decoder(cached_model(SMOL_INSTRUCT))
    ids = [decoder.tokenizer.start, *decoder.tokenizer.encode([TEXT])[0]]
    logits = decoder_logits(decoder.architecture, params, single_documents([ids]))[0]
    dtypes = {name: tensor.dtype for name, tensor in decoder.model.weights.tensors.items()}
    carried = copy_carried(decoder, UPath(tmp_path), Card())
    write_model(params, one_device(), decoder, carried, UPath(tmp_path / "exported"), dtypes)

    cases = [
        {"model": str(folder), "ids": ids, "logits": str(tmp_path / f"{i}.npy")}
        for i, folder in enumerate([cached_model(SMOL_INSTRUCT), tmp_path / "exported"])
    ]
    cases.append({"model": str(tmp_path / "exported"), "prompt": PROMPT})
    answers = run_oracle(Path(__file__).parent / "oracles" / "reading.py", json.dumps(cases))[2:]
    before, after = np.load(tmp_path / "0.npy"), np.load(tmp_path / "1.npy")
    assert np.abs(logits - before).max() < 1e-3 and np.array_equal(before, after)

    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    settings = {"text": {"text": str(tmp_path / "text.txt")}, "prompt": [PROMPT], "precision": "float32"}
    [result] = evaluate(EvalConfig(models=[SMOL_INSTRUCT], **settings))["models"]
    score = result["text"]["text"]
    nats = -log_softmax(before.astype(np.float64), axis=-1)[np.arange(len(ids) - 1), ids[1:]].sum()
    assert score["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(TEXT.encode()), rel=1e-4)
    assert score["perplexity"] == pytest.approx(math.exp(nats / (len(ids) - 1)), rel=1e-3)
    assert score["tokens_per_kilobyte"] == pytest.approx(1000 * (len(ids) - 1) / len(TEXT.encode()))
    assert [(s["answer"], s["stopped"]) for s in result["samples"]] == [(a["text"], True) for a in answers]
