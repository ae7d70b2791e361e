"""An adapter in the decoder. LoRAs run beside the frozen matrices, so no gradient is as large as one of those.

B batch, S sequence, I inputs, O outputs, R rank, L layers, V vocabulary, N new tokens, D hidden size.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from graft.models.lora_table import A, B, LoraTable, new_rows_name
from graft.models.params import Param, head_name
from graft.trainer.model.matmul import matmul, matmul_transposed
from graft.trainer.sharding import constrain, embed

_Params = dict[str, Array]
_FIRST_NEW_ID = "first_new_id"


def with_adapter(lora: LoraTable, params: _Params) -> _Params:
    """Turns the frozen parameters and the adapter's into those that the decoder runs on."""
    joined = {name: params[name] for name in (*lora.frozen, *lora.whole)}
    for module, parts in lora.modules.items():
        b_LRO, first = lora.scale * params[f"{module}.{B}"].mT, 0
        for part in parts:
            projection, last = part.name.removesuffix(".weight"), first + part.shape[-2]
            joined |= {f"{projection}.{A}": params[f"{module}.{A}"], f"{projection}.{B}": b_LRO[..., first:last]}
            first = last
    for name in lora.extended:
        rows_ND = joined[new_rows_name(name)] = params[new_rows_name(name)]
        joined[_FIRST_NEW_ID] = np.int32(lora.new_ids.start)  # type: ignore[assignment]
        if name == head_name(lora.arch):
            table_VD = params[name]
            joined[name] = jax.lax.dynamic_update_slice(
                table_VD, rows_ND.astype(table_VD.dtype), (lora.new_ids.start, 0)
            )
    return joined


def lora_outputs(params: _Params, projections: Sequence[Param], x_BSI: Array) -> dict[str, Array]:
    """Returns what the LoRAs add to projections of one input, by their names. One product serves all their As."""
    adapted = {p.name.removesuffix("weight"): p for p in projections if p.name.removesuffix("weight") + A in params}
    if not adapted:
        return {}
    a_RI = jnp.concatenate([params[module + A] for module in adapted]).astype(x_BSI.dtype)
    low_BSR = matmul(x_BSI, constrain(a_RI, None, projections[0].axes[1]))
    low_BSR = checkpoint_name(constrain(low_BSR, "batch", "sequence", None), "projection")
    outputs = {}
    for (module, param), own_BSR in zip(adapted.items(), jnp.split(low_BSR, len(adapted), axis=-1), strict=True):
        b_RO = constrain(params[module + B].astype(x_BSI.dtype), None, param.axes[0])
        outputs[param.name] = matmul_transposed(own_BSR, b_RO)
    return outputs


def look_up(params: _Params, name: str, tokens_BS: Array, dtype: DTypeLike) -> Array:
    """Returns the tokens' embeddings in a table. Those of new tokens come from the adapter, if it has them."""
    if new_rows_name(name) not in params:
        return embed(params[name], tokens_BS, dtype)
    rows_ND, row_BS = params[new_rows_name(name)], tokens_BS - params[_FIRST_NEW_ID]
    is_new_BS = (row_BS >= 0) & (row_BS < len(rows_ND))
    new_BSD = embed(rows_ND, jnp.where(is_new_BS, row_BS, 0), dtype)
    return jnp.where(is_new_BS[..., None], new_BSD, embed(jax.lax.stop_gradient(params[name]), tokens_BS, dtype))
