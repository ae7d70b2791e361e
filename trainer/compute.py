"""How the forward and backward passes are computed. This changes speed, memory and rounding, not the mathematics."""

from dataclasses import dataclass

LOSS_CHUNK = 512  # tokens whose logits exist at once
QUERY_BLOCK = 512  # queries whose scores exist at once, in XLA attention


@dataclass(frozen=True)
class ComputeOptions:
    precision: str = "float32"
    attention: str = "xla"
    remat: str = "none"
