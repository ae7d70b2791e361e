"""Times `graft extract-lora` and `graft moe` beside mergekit's, as whole processes, on SmolLM2. Linux only.

    uv run python benchmarks/merge_tools.py extract [--rank 128]   the Instruct model's adapter, beside an exact SVD
    uv run python benchmarks/merge_tools.py large                  graft's memory on a layer and the embeddings of an 8B
    uv run python benchmarks/merge_tools.py moe                    three experts, and where their routers send new text

Memory is peak resident size. Compare only ratios from one run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from shards import GRAFT, LAYER, timed

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "benchmarks" / "work" / "merge-tools"
ORACLES = Path(os.environ.get("GRAFT_ORACLES", ROOT / ".oracles")) / "bin"
BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGES, NUM_PROMPTS = ("en", "ko", "fi"), 8

ERRORS = """
import sys, torch
from safetensors.torch import load_file
rank, base, model, *adapters = sys.argv[1:]
old, new = (load_file(f"{folder}/model.safetensors") for folder in (base, model))
changes = {name: new[name].float() - old[name].float() for name in old if "_proj" in name}
best = torch.stack([torch.linalg.svdvals(change)[int(rank):].norm() for change in changes.values()])
total = torch.stack([change.norm() for change in changes.values()]).norm()
print(f"An exact SVD keeps {1 - (best.norm() / total) ** 2:.2%} of the squared difference.")
for adapter in adapters:
    saved = {key.removeprefix("base_model.model."): value.float()
             for key, value in load_file(f"{adapter}/adapter_model.safetensors").items()}
    product = lambda name: torch.matmul(*(saved[name.replace("weight", f"lora_{x}.weight")] for x in "BA"))
    errors = torch.stack([(change - product(name)).norm() for name, change in changes.items()])
    print(f"{adapter.rpartition('/')[2]:9} error {errors.norm() / best.norm():.4f} times the exact SVD's,"
          f" and at most {(errors / best)[best > 0].max():.4f} in any matrix")
"""
ROUTING = """
import json, sys, torch, transformers
texts = json.loads(sys.argv[1])
for folder in sys.argv[2:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, shares = transformers.AutoTokenizer.from_pretrained(folder), []
    for expert, own in enumerate(texts):
        for text in own:
            ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)[:48]]])
            with torch.no_grad():
                scores = torch.stack(model.model(ids, output_router_logits=True).router_logits)
            shares.append((scores[:, 1:].argmax(-1) == expert).float().mean())
    print(f"{folder.rpartition('/')[2]:9} sends {torch.stack(shares).mean():.1%} of tokens to their language's expert")
"""
LARGE = """
import sys, ml_dtypes, numpy as np
from pathlib import Path
from safetensors.numpy import save_file
shapes = {f"model.layers.0.{name}_proj.weight": shape for name, shape in LAYER.items() if name != "norm"}
shapes["model.embed_tokens.weight"] = 128256, 4096
for seed, folder in enumerate(sys.argv[1:]):
    values = np.random.default_rng(seed).normal(0, 0.02, 10_000_019).astype(ml_dtypes.bfloat16)
    Path(folder).mkdir()
    save_file({name: np.resize(values, shape) for name, shape in shapes.items()}, f"{folder}/model.safetensors")
""".replace("LAYER", repr(LAYER))


def cached(name):
    """Finds a model's folder in another process, since children inherit this one's peak of memory."""
    code = f"import huggingface_hub as h; print(h.hf_hub_download({name!r}, 'model.safetensors'))"
    return Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip()).parent


def race(ours, theirs):
    for warm_up in ([*GRAFT, "--help"], [theirs[0], "--help"]):
        timed(warm_up)
    runs = {"graft": timed([*GRAFT, *ours]), "mergekit": timed(theirs)}
    for name, run in runs.items():
        print(f"{name:9} {run.seconds:6.1f} s {run.cpu_seconds:6.1f} s of CPU {run.megabytes:6.0f} MB")
    print(f"graft is {runs['mergekit'].seconds / runs['graft'].seconds:.1f} times as fast.", flush=True)


def extract(rank):
    base, model, outputs = cached(BASE), cached(INSTRUCT), [WORK / "graft", WORK / "mergekit"]
    for folder in (base, model):
        timed(["cat", folder / "model.safetensors"])
    options = ["--model", model, "--base-model", base, "--max-rank", str(rank), "--out-path"]
    race(["extract-lora", *options, outputs[0]], [ORACLES / "mergekit-extract-lora", *options, outputs[1]])
    subprocess.run([ORACLES / "python", "-c", ERRORS, str(rank), base, model, *outputs], check=True)


def large(rank):
    subprocess.run([sys.executable, "-c", LARGE, WORK / "base", WORK / "model"], check=True)
    run = timed([*GRAFT, "extract-lora", WORK / "model", WORK / "graft", "--base", WORK / "base", "--rank", str(rank)])
    print(f"graft {run.seconds:.1f} s, {run.megabytes:.0f} MB")


def moe(_):
    def texts(language, part):
        lines = (ROOT / "configs" / "sample" / f"{language}.{part}.jsonl").read_text(encoding="utf-8").splitlines()
        return [json.loads(line)["text"][:100] for line in lines[:NUM_PROMPTS]]

    base, model, outputs = cached(BASE), cached(INSTRUCT), [WORK / "graft", WORK / "mergekit"]
    experts = [{"source_model": str(model), "positive_prompts": texts(language, "train")} for language in LANGUAGES]
    for gate_mode in ("hidden", "uniform_random"):
        print(f"gate_mode: {gate_mode}")
        recipe = WORK / "moe.yaml"
        settings = {"base_model": str(base), "experts": experts, "gate_mode": gate_mode}
        recipe.write_text(json.dumps(settings, ensure_ascii=False), encoding="utf-8")
        flag = "--i-understand-this-is-not-useful-without-training"
        race(["moe", recipe, outputs[0]], [ORACLES / "mergekit-moe", recipe, outputs[1], flag])
        if gate_mode == "hidden":
            held_out = json.dumps([texts(language, "valid") for language in LANGUAGES])
            subprocess.run([ORACLES / "python", "-c", ROUTING, held_out, *outputs], check=True)
        for output in outputs:
            shutil.rmtree(output)


def main():
    cases = {case.__name__: case for case in (extract, large, moe)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--rank", type=int, default=128)
    arguments = parser.parse_args()
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    cases[arguments.case](arguments.rank)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
