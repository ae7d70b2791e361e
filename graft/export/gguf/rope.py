"""States a decoder's RoPE for llama.cpp.

It computes linear scaling and the usual YaRN from keys. Some architectures also take a divisor for each frequency,
which can state any other scaling.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graft.core.storage import Json
from graft.export.gguf.targets import Target
from graft.models.architecture import Architecture, Attention
from graft.models.rope import Rope

_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}  # llama.cpp uses these, whatever the file says
_NEVER_TURNS = 1e30
_UNUSED = Rope(rope_theta=10000)


@dataclass(frozen=True)
class GgufRope:
    architecture: Architecture
    target: Target

    def keys(self) -> Json:
        rope = self._rope
        keys: Json = {"rope.dimension_count": rope.rotary_dim(self._head_dim), "rope.freq_base": rope.rope_theta}
        if self.target.sliding_rope == "own_theta" and self._sliding_ropes:
            keys["rope.freq_base_swa"] = self._sliding_ropes[0].rope_theta
        if self._is_computed and rope.rope_type != "default":
            keys |= {"rope.scaling.type": rope.rope_type, "rope.scaling.factor": rope.factor}
        if rope.rope_type == "longrope":
            keys["rope.scaling.type"] = rope.rope_type
        if rope.rope_type in ("yarn", "longrope") or rope.llama_4_scaling_beta:
            keys["rope.scaling.original_context_length"] = rope.original_max_position_embeddings
        if self._extra_amplitude != 1:
            keys["rope.scaling.attn_factor"] = self._extra_amplitude
        if rope.llama_4_scaling_beta:
            keys["attention.temperature_scale"] = rope.llama_4_scaling_beta
        return keys

    def tensors(self) -> dict[str, np.ndarray]:
        """Returns the tensors of divisors, by name."""
        rope = self._rope
        if rope.rope_type == "longrope":
            divisors = {
                "rope_factors_long": np.array(rope.long_factor),
                "rope_factors_short": np.array(rope.short_factor),
            }
        elif not self._is_computed:
            divisors = {"rope_freqs": 1 / np.maximum(rope.frequency_scales(self._head_dim), 1 / _NEVER_TURNS)}
        elif self.target.rope_freqs == "required":
            divisors = {"rope_freqs": np.ones(self._head_dim // 2)}
        else:
            return {}
        return {f"{name}.weight": values.astype(np.float32) for name, values in divisors.items()}

    def unsupported(self) -> Iterator[str]:
        """Yields what llama.cpp would compute differently."""
        architecture, target, rope = self.architecture, self.target, self._rope
        for index, layer in enumerate(architecture.layers):
            if layer.attention and bool(layer.attention.rope) != target.has_rope(architecture, index):
                has = "RoPE" if layer.attention.rope else "no RoPE"
                yield f"{has} in layer {index} of {architecture.num_hidden_layers}"
                break
        if any(each.rope != rope for each in self._scaled_attentions):
            yield "another RoPE for some of its layers"
        for sliding in dict.fromkeys(self._sliding_ropes):
            if sliding.rope_type != "default":
                yield f"{sliding.rope_type} RoPE in its sliding layers"
            if target.sliding_rope == "unscaled" and sliding.rope_theta != rope.rope_theta:
                yield "another `rope_theta` for its sliding layers"
        if self._sliding_ropes and target.sliding_rope == "own_theta" and self._extra_amplitude != 1:
            yield "RoPE with an `attention_factor` for its full layers only"
        if rope.rope_type == "longrope":
            if not target.longrope:
                yield "longrope RoPE"
        elif not self._is_computed and target.rope_freqs == "none":
            settings = "".join(f" with `{key}: {getattr(rope, key)}`" for key in self._unusual_yarn_keys)
            yield f"{rope.rope_type} RoPE{settings}"

    def advice(self) -> Iterator[str]:
        rope = self._rope
        if rope.rope_type == "longrope":
            yield (
                "llama.cpp chooses longrope's factors by the size of its context, not by the length of the text. "
                f"For texts of up to {rope.original_max_position_embeddings:,} tokens, set -c no higher than that."
            )
        if self._rounds_ramp:
            yield "llama.cpp rounds the ends of YaRN's ramp, for every gpt-oss file. Some low frequencies differ."

    @property
    def _scaled_attentions(self) -> list[Attention]:
        """The layers that llama.cpp gives the RoPE that the file states."""
        with_rope = [each for each in self.architecture.attentions if each.rope]
        return [each for each in with_rope if self.target.sliding_rope == "same" or not each.sliding_window]

    @property
    def _sliding_ropes(self) -> list[Rope]:
        """The RoPE of the other layers."""
        scaled = self._scaled_attentions
        return [each.rope for each in self.architecture.attentions if each.rope and each not in scaled]

    @property
    def _rope(self) -> Rope:
        ropes = (each.rope for each in [*self._scaled_attentions, *self.architecture.attentions])
        return next(filter(None, ropes), _UNUSED)

    @property
    def _head_dim(self) -> int:
        return [*self._scaled_attentions, *self.architecture.attentions][0].head_dim

    @property
    def _rounds_ramp(self) -> bool:
        """gpt-oss is published with `truncate: false`, and llama.cpp has no way to state that for it."""
        return self.target.name == "gpt-oss" and self._rope.rope_type == "yarn" and not self._rope.truncate

    @property
    def _unusual_yarn_keys(self) -> list[str]:
        keys = [key for key, fixed in _FIXED_YARN.items() if getattr(self._rope, key) != fixed]
        return [key for key in keys if self._rope.rope_type == "yarn" and not (key == "truncate" and self._rounds_ramp)]

    @property
    def _is_computed(self) -> bool:
        """Whether llama.cpp computes the frequencies from keys alone."""
        return self._rope.rope_type in ("default", "linear", "yarn") and not self._unusual_yarn_keys

    @property
    def _extra_amplitude(self) -> float:
        """What cos and sin must be multiplied by, beyond the default of YaRN, which llama.cpp applies itself."""
        rope = self._rope
        applied = 1.0
        if self._is_computed and rope.rope_type == "yarn":
            applied += 0.1 * math.log(max(1.0, rope.factor or 1.0))
        return 1.0 if math.isclose(rope.amplitude, applied, rel_tol=1e-6) else rope.amplitude / applied
