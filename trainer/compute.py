"""How the forward and backward passes are computed. This changes speed, memory and rounding, not the mathematics."""

from dataclasses import dataclass, replace

from graft.models.params import Role
from graft.trainer.topology import Chip

CAST_ROLES = (Role.EMBEDDING, Role.HEAD, Role.PROJECTION)  # these are used in `precision`, and the others in float32
LOSS_CHUNK = 512  # tokens whose logits exist at once
VOCABULARY_BLOCK = 1024  # on a CPU with a frozen head, the logits of each token that exist at once
QUERY_BLOCK = 512  # queries whose scores exist at once, in XLA attention
PLAIN_SPLASH_BLOCK = 512  # fits the fast memory (VMEM) that a kernel gets with no compiler flag
MAX_LOOKUP_SHARDS = 32  # with more, a device's part of an embedding is narrower than a TPU's 128 lanes
MAX_GATHERED_EMBEDDING = 1.5e9  # values: any model's head, but not Gemma 4's per-layer embeddings
HOPPER = 9.0  # its compute capability

# These settings follow MaxText's and Marin's published configs.
_ASYNC_GATHER = {"xla_enable_async_all_gather": "true"}  # lets the gathering of weights overlap the matrix products
# Only for v5e: on other chips, newer releases of libtpu refuse to start with collective fusion.
_COLLECTIVE_FUSION = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
_VMEM_KIB = "xla_tpu_scoped_vmem_limit_kib"  # larger splash blocks need more than the default
_TPU_FLAGS = {
    "v4": _ASYNC_GATHER,
    "v5e": _ASYNC_GATHER | _COLLECTIVE_FUSION | {_VMEM_KIB: "50000"},
    "v5p": _ASYNC_GATHER | {_VMEM_KIB: "50000"},
    "v6e": _ASYNC_GATHER | {_VMEM_KIB: "98304"},
}
_SPLASH_BLOCKS = {"v5p": 1024, "v6e": 2048}


@dataclass(frozen=True)
class ComputeOptions:
    """The defaults are the plain kernels, which run anywhere."""

    precision: str = "float32"
    attention: str = "xla"
    remat: str = "none"
    experts: str = "tiled"
    splash_block: int = PLAIN_SPLASH_BLOCK  # the most queries, and keys, that splash takes at once
    packed_layout: bool = False  # whether cuDNN gets each document's offset, in place of a dense mask

    def tuned_for(self, chip: Chip) -> "ComputeOptions":
        """Returns these options with the attention kernel's best settings for the chip."""
        if self.attention == "splash":
            return replace(self, splash_block=_SPLASH_BLOCKS.get(chip.generation, PLAIN_SPLASH_BLOCK))
        return replace(self, packed_layout=self.attention == "cudnn" and chip.compute_capability >= HOPPER)


def gathers_embedding(values: int, shards: int) -> bool:
    """Whether a lookup gathers the whole table on each device. `shards` devices share one copy of it."""
    return shards > MAX_LOOKUP_SHARDS and values <= MAX_GATHERED_EMBEDDING


def max_packed_documents(sequence_length: int) -> int:
    """The most documents in a sequence that cuDNN's packed layout takes.

    For each of them, its backward pass takes room for a whole sequence's queries in float32.
    """
    return min(64, max(16, sequence_length // 128))


def with_tpu_flags(user_flags: str, generation: str) -> str:
    """Returns LIBTPU_INIT_ARGS: graft's compiler flags for a generation such as v6e, except those that the user set."""
    given = {flag.lstrip("-").partition("=")[0] for flag in user_flags.split()}
    ours = _TPU_FLAGS.get(generation, {})
    flags = [f"--{name}={value}" for name, value in ours.items() if not given & {name, f"no{name}"}]
    return " ".join([*flags, user_flags]).strip()
