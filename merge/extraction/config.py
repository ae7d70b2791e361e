"""The settings of `graft extract-lora`."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from graft.core.config import Config, ModelRef, Size, as_list


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"Correct this regular expression: {error}") from None
    return text


Patterns = Annotated[list[Annotated[str, AfterValidator(_pattern)]], BeforeValidator(as_list)]


class ExtractLoraConfig(Config):
    """What to extract, and how.

    Attributes:
        model: The fine-tuned or merged model.
        base: The model that the adapter is for.
        rank: The largest rank of a matrix's LoRA.
        sv_epsilon: Singular values that are not above this are dropped, which lowers a matrix's rank.
        distribute_scale: Whether A and B each get the square roots of the singular values. Else A gets them whole.
        embed_lora: Whether the embedding and the head get LoRAs too. By default they are saved whole.
        save_modules: Modules to save whole, by the ends of their names, such as "down_proj".
        include: If given, only the parameters whose names match one of these regular expressions are extracted.
        exclude: Regular expressions for parameters to leave out.
        skip_undecomposable: Whether to leave out what can have no LoRA, such as norms and biases.
        seed: Seeds the randomized SVD.
        memory: The memory limit. It decides how many matrices are worked on at once, and never changes the result.
        threads: The most threads to use. By default there is one for each core.
    """

    model: ModelRef
    base: ModelRef
    rank: PositiveInt = 128
    sv_epsilon: NonNegativeFloat = 0
    distribute_scale: bool = True
    embed_lora: bool = False
    save_modules: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    include: Patterns = Field(default_factory=list)
    exclude: Patterns = Field(default_factory=list)
    skip_undecomposable: bool = False
    seed: NonNegativeInt = 0
    memory: Size = 1 << 30
    threads: PositiveInt | None = None


SAFE_KEYS = ("memory", "threads")
