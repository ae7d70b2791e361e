"""Small training runs, and the decoder run directly."""

import json

import numpy as np

from tests.support.tiny import SAMPLE, load_tensors, tiny_model


def train_settings(model, **changes):
    return {
        "model": str(model),
        "data": [{"path": str(SAMPLE / "en.train.jsonl")}],
        "sequence_length": 32,
        "batch_size": 8,
        "steps": 6,
        "precision": "float32",
        "optimizer": {"learning_rate": 0.01, "warmup_steps": 2},
        "checkpoint": {"every_steps": 2},
        **changes,
    }


def train_here(model, out, profile=False, **changes):
    from graft.commands.train import TrainConfig, train

    return train(TrainConfig(**train_settings(model, **changes)), out, profile=profile)


def saved_run(folder, **changes):
    """A tiny finished run, with checkpoints 2, 4 and 6."""
    train_here(tiny_model(folder / "base"), folder / "run", **changes)
    return folder / "run"


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_bytes().splitlines()]


def losses(out):
    return [line["loss"] for line in metrics(out)]


def weight_bytes(out):
    return {name: values.tobytes() for name, values in load_tensors(out / "model").items()}


def one_device():
    import jax

    from graft.trainer.devices import build_mesh

    return build_mesh({"data": 1, "fsdp": 1, "tensor": 1}, jax.devices()[:1])


def single_documents(tokens):
    """A batch whose sequences each hold one document."""
    from graft.trainer.data import Batch

    tokens = np.asarray(tokens, np.int32)
    targets = np.concatenate([tokens[:, 1:], np.full((len(tokens), 1), -1, np.int32)], axis=1)
    return Batch(tokens, targets, np.zeros_like(tokens), np.indices(tokens.shape, np.int32)[1])


def packed_documents(documents, shape):
    """A batch of this shape, which the documents fill exactly."""
    from graft.trainer.data import Batch

    alone = [single_documents([ids]) for ids in documents]
    numbered = [batch._replace(segments=batch.segments + number) for number, batch in enumerate(alone)]
    return Batch(*(np.concatenate(parts, axis=1).reshape(shape) for parts in zip(*numbered, strict=True)))


def decoder_logits(arch, params, batch):
    import jax

    from graft.models.params import head_name
    from graft.trainer.compute import ComputeOptions
    from graft.trainer.loss import logits
    from graft.trainer.model import forward

    @jax.jit
    def run(params):
        hidden = forward(arch, ComputeOptions(), params, batch.tokens, batch.segments, batch.positions)
        return jax.vmap(lambda x: logits(x, params[head_name(arch)], arch.final_logit_softcapping).T)(hidden)

    return np.asarray(run(params))


def load_decoder(folder):
    from graft.models.decoder import open_decoder
    from graft.models.lookup import open_model
    from graft.trainer.model_io import load_params

    decoder = open_decoder(open_model(folder))
    return decoder, load_params(decoder, one_device())


def largest_file(folder):
    return max((file for file in (folder / "state").rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


def flip_a_bit(folder):
    data = bytearray(largest_file(folder).read_bytes())
    data[len(data) // 2] ^= 1
    largest_file(folder).write_bytes(data)
