"""Training tokens per second, as a ratio to transformers with torch at its best setting.

uv run python -m benchmarks.train                   on the CPU: SmolLM2-135M, and a Qwen3.5 and a Qwen3-MoE of that size
uv run python -m benchmarks.train --before COMMIT   also SmolLM2-135M with an earlier graft
uv run python -m benchmarks.train --gpu             a Llama of 1.2B random weights on one GPU
"""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.large_model import write_large_model
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.trainer.hardware import cpu_has_bfloat16
from graft.trainer.metrics import read_metrics

ROOT = Path(__file__).resolve().parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M"
RANDOM_MODELS = {  # with SmolLM2's tokenizer
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    "qwen3-moe": {  # Qwen3-30B-A3B with a quarter of its widths, layers and experts
        "model_type": "qwen3_moe",
        "hidden_size": 512,
        "moe_intermediate_size": 192,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 64,
    },
}
# transformers also has batched_mm, which copies an expert for each token: 10 GB a layer here.
TORCH_EXPERTS = ("eager", "grouped_mm")


class Sizes(NamedTuple):
    batch_size: int
    sequence_length: int
    steps: int


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text(encoding="utf-8") if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    features = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in text.split()]
    bfloat16 = "with" if cpu_has_bfloat16() else "without"
    facts = [name[1] if name else platform.machine(), f"{os.cpu_count()} cores", *features]
    return f"{', '.join(facts)}, {bfloat16} bfloat16 instructions"


def write_model(name: str, folder: Path, options: argparse.Namespace) -> Path:
    if options.gpu:
        return write_large_model(folder, "llama-1b", random=True)
    (smol := open_model(SMOL)).download()
    if name == "llama":
        return Path(smol.folder.path)
    config = RANDOM_MODELS[name] | {"vocab_size": 49152, "tie_word_embeddings": True, "eos_token_id": 0}
    subprocess.run([options.python, ROOT / "benchmarks" / "train_model.py", folder, json.dumps(config)], check=True)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(smol.folder.path) / file, folder / file)
    return folder


def graft_steps(source: Path, model: Path, out: Path, device: str, sizes: Sizes) -> list[dict]:
    """Trains with the graft in `source`, and returns the metrics of the steps after the first two."""
    config = {"model": str(model), "data": str(ROOT / "configs" / "sample" / "ko.train.jsonl"), "accelerator": device}
    out.with_suffix(".yaml").write_text(json.dumps(config | sizes._asdict()), encoding="utf-8")
    command = [sys.executable, "-m", "graft", "train", out.with_suffix(".yaml"), out]
    subprocess.run(command, check=True, cwd=source, stdout=sys.stderr)  # which leaves stdout to the report
    return read_metrics(locate(out))[2:]


def torch_settings(name: str, gpu: bool) -> list[str]:
    # Without instructions for it, torch's bfloat16 takes minutes a step.
    settings = ["bfloat16"] if gpu else ["float32"] + ["bfloat16"] * cpu_has_bfloat16()
    if name == "qwen3-moe":
        settings = [f"{setting}+{experts}" for setting in settings for experts in TORCH_EXPERTS]
    return [setting + suffix for suffix in ("", "+compile") for setting in settings]


def compare(name: str, work: Path, options: argparse.Namespace) -> list[str]:
    sizes, device = (Sizes(8, 2048, 22), "gpu") if options.gpu else (Sizes(4, 256, 7), "cpu")
    model = write_model(name, work / "model", options)
    runs = {"graft": graft_steps(ROOT, model, work / "out", device, sizes)}
    if options.before and name == "llama":
        (work / "source").mkdir()
        archive = subprocess.check_output(["git", "archive", options.before], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=work / "source", check=True)
        runs[f"graft at {options.before}"] = graft_steps(work / "source", model, work / "before", device, sizes)
    ours = {label: statistics.median(line["tokens_per_second"] for line in lines) for label, lines in runs.items()}

    peers, failed = {}, []
    for setting in options.torch or torch_settings(name, options.gpu):
        arguments = [ROOT / "benchmarks" / "train_torch.py", model, "cuda" if options.gpu else "cpu", setting]
        done = subprocess.run([options.python, *arguments, *map(str, sizes)], stdout=subprocess.PIPE, check=False)
        if done.returncode == 0:
            peers[f"torch {setting}"] = json.loads(done.stdout.splitlines()[-1])
        else:
            failed.append(f"torch {setting}")

    report = [name, *(f"  {label:36}{speed:10,.1f} tokens/s" for label, speed in (ours | peers).items())]
    report += [f"  {label:36}{'failed':>10}" for label in failed]
    if "mfu" in runs["graft"][0]:
        report.append(f"  graft's MFU is {statistics.median(line['mfu'] for line in runs['graft']):.1%}")
    if peers:
        report.append(f"  graft is {ours['graft'] / max(peers.values()):.2f} times as fast as torch at its best")
    return report


def delta_net_memory() -> list[str]:
    """Compiles the forward and backward pass of one Qwen3.5 delta net, and reads the compiler's memory."""
    import jax

    from graft.trainer.model.delta_net import DeltaNetWeights, gated_delta_net

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "float32")

    heads, size = 8, 128
    weights = DeltaNetWeights(array(3 * heads * size, 4), array(heads), array(heads), array(size))
    grads = jax.jit(jax.grad(lambda inputs, segments: gated_delta_net(*inputs, segments, heads, 1e-6).sum()))
    report = [f"memory of a delta net with {heads} heads of {size}, forward and backward"]
    for length in (1024, 4096, 16384, 65536):
        inputs = [weights, *(array(1, length, width) for width in (3 * heads * size, heads * size, heads, heads))]
        compiled = grads.lower(inputs, jax.ShapeDtypeStruct((1, length), "int32")).compile()
        used = compiled.memory_analysis().temp_size_in_bytes
        report.append(f"  {length:7,} tokens{used / 2**20:10,.0f} MiB{used / length / 1024:8.1f} KiB a token")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--models", nargs="*", choices=["llama", *RANDOM_MODELS], default=["llama", *RANDOM_MODELS])
    parser.add_argument("--before", metavar="COMMIT")
    parser.add_argument("--torch", nargs="*", metavar="SETTING", help="such as float32 or bfloat16+grouped_mm+compile")
    oracles = Path(os.environ.get("GRAFT_ORACLES", ROOT / ".oracles"))
    parser.add_argument("--python", default=oracles / "bin" / "python", help="one that has torch and transformers")
    options = parser.parse_args()

    print(f"CPU: {describe_cpu()}", flush=True)
    for name in ["llama"] if options.gpu else options.models:
        with tempfile.TemporaryDirectory() as scratch:
            print(*compare(name, Path(scratch), options), sep="\n", flush=True)
    if not options.gpu:
        print(*delta_net_memory(), sep="\n")


if __name__ == "__main__":
    main()
