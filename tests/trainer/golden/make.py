"""Writes expected.json from transformers and torch: .oracles/bin/python -m tests.trainer.golden.make"""

import json
from pathlib import Path

import torch
import transformers

from tests.trainer.cases import GOLDEN_CASES, MUON_SHAPES, TOKENS, case_config, seeded_values, seeded_weight


def last_logits(name):
    """Returns the first logits at the last position, which depend on the RoPE of every layer."""
    config = transformers.AutoConfig.for_model(**case_config(name))
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    with torch.no_grad():
        for tensor, weight in model.state_dict().items():
            if tensor != "lm_head.weight" or not config.tie_word_embeddings:
                weight.copy_(torch.tensor(seeded_weight(tensor, weight.shape)))
        return model.eval()(torch.tensor(TOKENS[:1])).logits[0, -1, :8]


def muon_update(name):
    """Returns the first update of a matrix, at a learning rate of 1."""
    weight = torch.nn.Parameter(torch.zeros(MUON_SHAPES[name]))
    weight.grad = torch.tensor(seeded_values(name, MUON_SHAPES[name]))
    torch.optim.Muon([weight], lr=1, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    return -weight.detach()


def rounded(values):
    return [round(value, 6) for value in values.tolist()]


if __name__ == "__main__":
    updates = {name: muon_update(name) for name in MUON_SHAPES}
    expected = {
        "made_with": {"torch": torch.__version__, "transformers": transformers.__version__},
        "logits": {name: rounded(last_logits(name)) for name in GOLDEN_CASES},
        "muon": {name: {"norm": round(u.norm().item(), 6), "start": rounded(u[0, :8])} for name, u in updates.items()},
    }
    Path(__file__).with_name("expected.json").write_text(json.dumps(expected, indent=1) + "\n", encoding="utf-8")
