"""Which class of torch module holds a parameter, as far as its name and the config tell. peft needs to know.

Names are those of the running model. A name that is not listed here is treated as an unknown module, which is safe.
"""

import re

from graft.models.config import ModelConfig

_LINEAR = re.compile(
    r"(^|\.)(\w+_proj(_\w+)?|proj(_\w+)?|project_[qkv]|query|key|value|query_key_value|W?qkv|[Ww]?[qkvo]|[Ww]i(_\d)?|wq_b"
    r"|(dense|fc|lin|linear|w)_?\d?|dense_\w+|fc_(in|out)|linear_fc\d|(in|out)put_linear|\w+_lin|c_attn|c_fc"
    r"|to_([qkv]|out\.0)|net\.2)\.weight$"
)
# Their parents read the weight without calling the module, or they are no plain linear layers.
_NOT_CALLED = re.compile(
    r"\.((mixer|mamba|mamba_\w+)\.(out|dt)_proj|head\.attention\.out_proj|o_a_proj|(gate|router)\.\w+)\.weight$"
)
_EXPERTS = re.compile(r"\.experts\.(gate_up|gate|up|down)_proj$")
_CONV1D_TYPES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt")
_TRANSPOSED_EXPERT_TYPES = ("gpt_oss", "aria_text", "ergo", "openai_privacy_filter")


def is_linear(parameter: str, shape: tuple[int, ...]) -> bool:
    """Whether this is the matrix of a linear layer, or the matrices of fused experts."""
    if len(shape) == 3:
        return bool(_EXPERTS.search(parameter))
    return len(shape) == 2 and bool(_LINEAR.search(parameter)) and not _NOT_CALLED.search(parameter)


def is_shared_by_layers(parameter: str) -> bool:
    """Whether other layers use this parameter too, under names that are not stored, as in Zamba."""
    return ".shared_transf" in parameter


def has_transposed_linears(config: ModelConfig) -> bool:
    """Whether linear layers are [inputs, outputs], as GPT-2's Conv1D is."""
    return config.text.model_type in _CONV1D_TYPES


def has_transposed_experts(config: ModelConfig) -> bool:
    """Whether the module of fused experts tells peft that they are [experts, inputs, outputs]."""
    return config.text.model_type in _TRANSPOSED_EXPERT_TYPES


def is_bare_model(config: ModelConfig) -> bool:
    """Whether the model was saved by a class with no head, such as BertModel."""
    return any(re.search(r"(?<!Head)Model$", name) for name in config.architectures)


def is_causal_lm(config: ModelConfig) -> bool:
    """Whether the model generates text from text before it. One that names no class is taken to."""
    classes = config.architectures or ["ForCausalLM"]
    generates = any(name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for name in classes)
    return bool(config.model_type) and generates and not config.is_encoder_decoder
