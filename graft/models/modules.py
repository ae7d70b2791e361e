"""Which module of a multimodal model a tensor belongs to. The modules have mergekit's names."""

import re
from collections.abc import Collection

from graft.models.config import ModelConfig
from graft.models.conversions import conversions_of

TEXT_DECODER = "text_decoder"
VISION_TOWER = "vision_tower"
AUDIO_TOWER = "audio_tower"
PROJECTOR = "multi_modal_projector"

# For the model types whose modules the table does not list.
_OTHER_MODULES = re.compile(r"vision|visual|image|audio|projector|connector")
_VISION = re.compile(r"vision|visual|image_(tower|encoder|embed)|video_tower|^vit$")
_AUDIO = re.compile(r"audio|speech|^encoder$")
_PROJECTOR = re.compile(r"project|connector|merger|adapter|aligner|resampler|^embed_|_embedder$")


def module_of(name: str, config: ModelConfig) -> str:
    """Returns the tensor's module. Whatever is neither a tower nor the decoder counts as the projector."""
    if not is_multimodal(config):
        return TEXT_DECODER
    conversions = conversions_of(config)
    parameter = conversions.load(name).parameter.removeprefix("embed_tokens_extend.")  # where Phi-4 has its towers
    first, _, rest = parameter.partition(".")
    if first not in conversions.other_modules and not _OTHER_MODULES.search(first):
        return TEXT_DECODER
    if _PROJECTOR.search(first) or rest.startswith(("merger.", "deepstack_merger_list.")):  # Qwen's is in its tower
        return PROJECTOR
    if _AUDIO.search(first):
        return AUDIO_TOWER
    return VISION_TOWER if _VISION.search(first) else PROJECTOR


def is_in_decoder(name: str, config: ModelConfig) -> bool:
    """Whether the tensor is the text decoder's or its head's. In a model that is not multimodal, all are."""
    return module_of(name, config) == TEXT_DECODER


def listed_module(name: str, config: ModelConfig, listed: Collection[str]) -> str:
    """Returns which of a merge's `modules` takes the tensor: its own module, or one that is a part of its name."""
    module = module_of(name, config)
    if module != TEXT_DECODER and module in listed:
        return module
    parts = name.split(".")
    return next((each for each in listed if each in parts), TEXT_DECODER)


def is_multimodal(config: ModelConfig) -> bool:
    """Whether there are modules beside the decoder. Qwen2.5-VL is published with no section for its decoder."""
    return config.is_wrapper or any(map(config.section, ("vision_config", "audio_config")))
