"""The settings of `graft moe`: mergekit-moe's YAML, and graft's own keys beside it."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from graft.core.config import Config, Size, as_list
from graft.core.errors import Problems
from graft.merge.config import Dtype, Reference
from graft.models.families.family import MAX_EXPERTS
from graft.weights.writer import DEFAULT_SHARD_SIZE

GateMode = Literal["hidden", "hidden_last", "hidden_avg", "cheap_embed", "random", "uniform_random"]
_MODEL_TYPES = {"mixtral": "mixtral", "qwen3moe": "qwen3_moe"}


def _model_type(name: str) -> str:
    if model_type := _MODEL_TYPES.get(re.sub(r"[-_ ]", "", name.lower())):
        return model_type
    raise ValueError("Leave it out. graft writes Mixtral for llama and mistral models, and Qwen3-MoE for qwen3")


def _no_shared_experts(experts: Any) -> None:
    if experts:
        raise ValueError("Move it to `experts`: neither Mixtral nor Qwen3-MoE has a shared expert")


def _without_blanks(prompts: Any) -> list[Any]:
    """Model cards often have an empty prompt where they mean none."""
    return [prompt for prompt in as_list(prompts) if prompt is not None and str(prompt).strip()]


Prompts = Annotated[list[str], BeforeValidator(_without_blanks)]


class ExpertConfig(Config):
    """A model whose MLPs become one expert.

    Attributes:
        source_model: The model.
        positive_prompts: Texts like those that the router should send to it.
        negative_prompts: Texts that it should not get.
        noise_scale: The standard deviation of Gaussian noise that is added to its weights.
        residual_scale: Multiplies its output.
    """

    source_model: Reference
    positive_prompts: Prompts = Field(default_factory=list)
    negative_prompts: Prompts = Field(default_factory=list)
    noise_scale: NonNegativeFloat | None = None
    residual_scale: float | None = None


class MoeConfig(Config):
    """The settings of `graft moe`. docs/experts.md describes them."""

    base_model: Reference
    experts: list[ExpertConfig] = Field(min_length=1, max_length=MAX_EXPERTS)
    gate_mode: GateMode = "hidden"
    experts_per_token: PositiveInt = 2
    dtype: Dtype | None = None
    architecture: Annotated[str, AfterValidator(_model_type)] | None = None
    shared_experts: Annotated[None, BeforeValidator(_no_shared_experts)] = None
    seed: NonNegativeInt = 0
    max_shard_size: Size = Field(DEFAULT_SHARD_SIZE, gt=0)

    @property
    def uses_prompts(self) -> bool:
        return not self.gate_mode.endswith("random")

    def check(self) -> None:
        """Refuses experts that the router could not choose among."""
        with Problems() as problems:
            if self.experts_per_token > len(self.experts):
                cause = f"`experts_per_token` is {self.experts_per_token}, but `experts` lists {len(self.experts)}."
                problems.add(cause, "Lower it, or add experts.")
            seen: dict[tuple[frozenset[str], frozenset[str]], int] = {}
            for number, expert in enumerate(self.experts if self.uses_prompts else ()):
                positive, negative = frozenset(expert.positive_prompts), frozenset(expert.negative_prompts)
                if not positive:
                    cause = f"`experts.{number}` has no `positive_prompts`, which `gate_mode: {self.gate_mode}` needs."
                    problems.add(cause, "Add some. To train the router instead, set `gate_mode: uniform_random`.")
                elif positive == negative:
                    problems.add(f"`experts.{number}` has the same positive and negative prompts.", "Change either.")
                elif (first := seen.setdefault((positive, negative), number)) != number:
                    cause = f"`experts.{first}` and `experts.{number}` have the same prompts."
                    problems.add(cause, "Give each its own, so that the router can tell them apart.")
