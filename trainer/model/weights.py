"""Parameters, with the two operations that every part of the decoder applies them by.

B batch, S sequence, I inputs, O outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from graft.models.architecture import Architecture
from graft.models.params import Param
from graft.trainer.model.lora import lora_outputs
from graft.trainer.model.matmul import matmul
from graft.trainer.model.one_token import is_one_token_on_cpu, one_token_matmul
from graft.trainer.sharding import constrain, gather_weight

Params = dict[str, Array]  # by their names in `param_table`. One layer's are by local name, and have no layer axis.


@dataclass(frozen=True)
class Weights:
    """The parameters of the whole decoder or of one layer, with their entries in the table."""

    arch: Architecture
    table: dict[str, Param]
    params: Params

    def linear(self, name: str, x_BSI: Array) -> Array:
        return self.linears([name], x_BSI)[0]

    def linears(self, names: Sequence[str], x_BSI: Array) -> list[Array]:
        """Applies several projections to one input, with any LoRAs that they have."""
        projections = [self.table[f"{name}.weight"] for name in names]
        added, outputs = lora_outputs(self.params, projections, x_BSI), []
        for name, param in zip(names, projections, strict=True):
            if is_one_token_on_cpu(x_BSI):
                y_BSO = one_token_matmul(x_BSI, self.params[param.name]).astype(x_BSI.dtype)
            else:
                y_BSO = matmul(x_BSI, gather_weight(self.params[param.name].astype(x_BSI.dtype), param))
            if param.name in added:
                y_BSO += added[param.name]
            y_BSO = checkpoint_name(constrain(y_BSO, "batch", "sequence", param.axes[0]), "projection")
            bias_O = self.params.get(f"{name}.bias")
            outputs.append(y_BSO if bias_O is None else y_BSO + bias_O.astype(y_BSO.dtype))
        return outputs

    def norm(self, name: str, x: Array, scale: float = 1.0) -> Array:
        """Applies the norm of this name over the last axis, and multiplies by `scale`."""
        weight = self.params[f"{name}.weight"].astype(jnp.float32) + self.arch.norm_offset
        return normalize(self.arch, x, weight if scale == 1 else scale * weight)


def normalize(arch: Architecture, x: Array, weight: Array | None = None) -> Array:
    """The model's type of norm, computed in float32."""
    x32 = x.astype(jnp.float32)
    if arch.norm_type == "layer":
        x32 -= jnp.mean(x32, axis=-1, keepdims=True)
    normed = x32 * jax.lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + arch.norm_eps)
    return (normed if weight is None else normed * weight).astype(x.dtype)
