"""The work of `graft doctor --bench`, on this machine or on a cluster's hosts."""

import uuid
from functools import partial
from typing import TYPE_CHECKING

from graft.core.hosts import THIS_PROCESS, Host, Hosts
from graft.core.storage import Json, Location, locate, remove_tree
from graft.models.config import ModelConfig
from graft.models.families import read_architecture

if TYPE_CHECKING:
    from upath import UPath

    from graft.models.architecture import Architecture

# Layers, hidden size, vocabulary, sequence length, and sequences for each device. The first is Llama 3.2 1B's shape.
SIZES = ((16, 2048, 128256, 2048, 8), (12, 1024, 32000, 2048, 2), (8, 512, 16000, 512, 2), (2, 128, 2000, 128, 2))


def bench(out: Location, hosts: Hosts = THIS_PROCESS) -> Json:
    """Measures the hosts' devices, their links, and saving to `out`. It removes what it saved."""
    models = [(_llama(layers, hidden, vocab), length, sequences) for layers, hidden, vocab, length, sequences in SIZES]
    folder = locate(out) / f"checkpoints-{uuid.uuid4().hex[:8]}"
    try:
        return hosts.together(partial(_on_host, models, folder))[0]
    finally:
        remove_tree(folder)


def _llama(layers: int, hidden_size: int, vocab_size: int) -> "Architecture":
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden_size, "intermediate_size": 4 * hidden_size}
    heads = {"num_attention_heads": hidden_size // 64, "num_key_value_heads": max(1, hidden_size // 256)}
    others = {"vocab_size": vocab_size, "tie_word_embeddings": True, "max_position_embeddings": 8192}
    return read_architecture(ModelConfig({"model_type": "llama"} | sizes | heads | others))


def _on_host(models: list[tuple["Architecture", int, int]], folder: "UPath", host: Host) -> Json:
    from graft.trainer.bench import BenchModel, bench_on_host

    return bench_on_host([BenchModel(*model) for model in models], folder, host)
