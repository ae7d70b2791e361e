"""The train config. docs/training.md explains each key."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from graft.core.config import Config, Count, ModelRef, PathRef, Size, TextRef, as_list, path_as_str
from graft.models.rope_extension import RopeConfig
from graft.models.tokenizer.named_templates import TEMPLATES
from graft.trainer.data import DataSource
from graft.trainer.lora_config import LoraConfig

Part = Literal["everything", "layers", "embeddings", "input", "head", "new_rows", "new_input_rows", "new_head_rows"]
Parts = Annotated[list[Part], BeforeValidator(as_list), Field(min_length=1)]
StepRange = tuple[PositiveInt, PositiveInt]
LayerRange = tuple[int, int]  # the first and the last. A negative number counts from the end
# The bounds leave room for any real run. They catch a lost minus sign, and values that float32 rounds to 0 or 1.
MAX_STEPS, MAX_TOKENS_PER_STEP = 10**9, 2**28
Steps = Annotated[Count, Field(gt=0, le=MAX_STEPS)]
WarmupSteps = Annotated[int, Field(ge=0, le=MAX_STEPS)]
BatchSize = Annotated[int, Field(gt=0, le=2**17)]
LearningRate = Annotated[float, Field(ge=1e-15, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, le=0.9999999)]
SequenceLength = Annotated[int, Field(ge=2)]
BUDGET_KEYS = ("steps", "tokens", "epochs")
# These may change between attempts, since they alter neither the data nor the mathematics.
FREE_KEYS = (
    *("accelerator", "mesh", "attention", "remat", "gradient_accumulation", "token_cache", "out_dtype"),
    *("checkpoint", "valid", "tasks", "evaluation", "logging"),
    *("skip_steps", "max_bad_steps", "max_high_loss_steps"),
)


def _guesses(**others: str) -> dict[str, str]:
    """Turns `key="name name"` into {name: key}."""
    return {name: key for key, names in others.items() for name in names.split()}


# Other trainers' names for graft's keys.
_OPTIMIZER_GUESSES = _guesses(
    name="optim type",
    learning_rate="lr peak_lr max_lr",
    warmup_steps="warmup warmup_ratio num_warmup_steps",
    schedule="scheduler lr_scheduler lr_scheduler_type lr_schedule",
    final_rate_share="min_lr min_lr_ratio min_lr_rate final_lr end_lr",
    decay_share="decay_ratio decay_steps",
    weight_decay="wd",
    beta1="b1 adam_beta1 betas",
    beta2="b2 adam_beta2",
    epsilon="eps adam_epsilon",
    clip_norm="max_grad_norm grad_clip gradient_clipping clip_grad_norm",
    balance_loss="router_aux_loss_coef aux_loss_coef load_balance_loss_weight",
)
_LENGTH_GUESSES = _guesses(
    steps="max_steps num_steps num_train_steps total_steps",
    tokens="max_tokens num_tokens",
    epochs="num_epochs num_train_epochs",
)
_TRAIN_GUESSES = _guesses(
    model="base_model model_name model_name_or_path",
    data="dataset datasets train_file",
    valid="validation validation_file eval_dataset",
    valid_fraction="val_set_size val_size validation_split test_size",
    sequence_length="max_length max_seq_length max_seq_len seq_len seq_length sequence_len block_size",
    batch_size="global_batch_size train_batch_size",
    gradient_accumulation="gradient_accumulation_steps grad_accum_steps grad_accum",
    precision="dtype bf16 mixed_precision",
    remat="gradient_checkpointing",
    lora="adapter peft use_peft lora_r lora_rank lora_alpha",
    attention="attn_implementation",
) | {
    "save_steps": "checkpoint.every_steps",
    "save_total_limit": "checkpoint.keep",
    "eval_steps": "evaluation.every_steps",
    "wandb_project": "logging.wandb_project",
}


def _as_sources(value: Any) -> Any:
    return [{"path": item} if isinstance(item, str) else item for item in map(path_as_str, as_list(value))]


def _dotted(value: Any) -> Any:
    """Joins nested keys with dots. `--set` nests them, and a later one replaces an earlier."""
    if not isinstance(value, dict):
        return value
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat |= (
            {f"{key}.{inner}": each for inner, each in _dotted(item).items()} if isinstance(item, dict) else {key: item}
        )
    return flat


def _as_ranges(value: Any) -> Any:
    return [(item, item) if isinstance(item, int) else item for item in as_list(value)]


def _as_layer_ranges(value: Any) -> Any:
    match value:
        case [int(first), int(last)] if last != first + 1:
            raise ValueError(f"Write [[{first}, {last}]] for a range, or [[{first}, {first}], {last}] for two layers")
    return _as_ranges(value)


Sources = Annotated[
    list[DataSource], BeforeValidator(_as_sources, list[DataSource | str] | DataSource | str), Field(min_length=1)
]


class OptimizerConfig(Config):
    guessed_keys: ClassVar[Mapping[str, str]] = _OPTIMIZER_GUESSES

    name: Literal["adamw", "adafactor", "muon"] = "adamw"
    learning_rate: LearningRate = 3e-4
    new_token_lr_scale: Annotated[float, Field(gt=0, le=10_000)] = 1.0
    warmup_steps: WarmupSteps | None = None
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    final_rate_share: Share = 0.1
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    weight_decay: Share = 0.1
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    epsilon: Annotated[float, Field(ge=1e-37, le=1)] = 1e-8
    clip_norm: Annotated[float, Field(ge=1e-10, le=1e30)] | None = 1.0
    z_loss: Share = 0.0
    balance_loss: Share | None = None  # None takes the model's `router_aux_loss_coef`


class TrainLength(Config):
    guessed_keys: ClassVar[Mapping[str, str]] = _LENGTH_GUESSES

    steps: Steps | None = None
    tokens: Annotated[Count, Field(gt=0, le=10**15)] | None = None
    epochs: Annotated[float, Field(ge=1e-9, le=10_000)] | None = None


class StageConfig(TrainLength):
    guessed_keys: ClassVar[Mapping[str, str]] = {"lr": "learning_rate"}

    train: Parts = Field(default=["everything"])
    layers: Annotated[list[LayerRange], BeforeValidator(_as_layer_ranges, list[LayerRange | int] | int)] = Field(
        default=[]
    )
    learning_rate: LearningRate | None = None
    warmup_steps: WarmupSteps | None = None
    data: Sources | None = None
    sequence_length: SequenceLength | None = None
    batch_size: BatchSize | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if sum(getattr(self, key) is not None for key in BUDGET_KEYS) != 1:
            raise ValueError("Give each stage either `steps`, `tokens` or `epochs`")
        if self.layers and not {"everything", "layers"} & set(self.train):
            raise ValueError("`layers` chooses among the layers, so add `layers` or `everything` to `train`")
        return self


class MeshConfig(Config):
    data: PositiveInt | None = None
    fsdp: PositiveInt | None = None
    expert: PositiveInt | None = None
    context: PositiveInt | None = None
    tensor: PositiveInt | None = None


class CheckpointConfig(Config):
    guessed_keys: ClassVar[Mapping[str, str]] = _guesses(every_steps="save_steps", keep="save_total_limit max_to_keep")

    every_steps: PositiveInt | None = None
    every_minutes: PositiveFloat | None = 15
    keep: PositiveInt = 3
    keep_every_steps: PositiveInt | None = None
    keep_steps: Annotated[list[PositiveInt], BeforeValidator(as_list)] = Field(default=[])


class EvaluationConfig(Config):
    every_steps: PositiveInt | None = None
    text_field: str = "text"
    max_bytes: Annotated[Size, Field(gt=0)] = 2_000_000
    num_fewshot: Annotated[int, Field(ge=0, le=1000)] = 0
    limit: PositiveInt | None = None  # of each task's items


class LoggingConfig(Config):
    wandb_project: str | None = None


class TrainConfig(TrainLength):
    """The settings of `graft train`. Give `model`, `data`, and one of `steps`, `tokens`, `epochs` and `stages`."""

    guessed_keys: ClassVar[Mapping[str, str]] = (
        _TRAIN_GUESSES
        | {name: f"optimizer.{key}" for name, key in _OPTIMIZER_GUESSES.items()}
        | {key: f"optimizer.{key}" for key in OptimizerConfig.model_fields if key != "name"}
    )

    model: ModelRef
    data: Sources
    chat_template: str | None = None
    valid: dict[str, TextRef] = Field(default={})
    tasks: dict[str, TextRef] = Field(default={})
    valid_fraction: Annotated[float, Field(ge=1e-6, le=0.5)] | None = None
    sequence_length: SequenceLength = 256
    rope: RopeConfig | None = None
    batch_size: BatchSize = 8
    stages: list[StageConfig] = Field(default=[])
    lora: LoraConfig | None = None
    restart: bool | None = None
    seed: NonNegativeInt = 0
    optimizer: OptimizerConfig = OptimizerConfig()
    skip_steps: Annotated[list[StepRange], BeforeValidator(_as_ranges, list[StepRange | int] | int)] = Field(default=[])
    max_bad_steps: PositiveInt = 5
    max_high_loss_steps: PositiveInt | None = None
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    accelerator: Literal["auto", "tpu", "gpu", "cpu"] = "auto"
    mesh: MeshConfig = MeshConfig()
    attention: Literal["auto", "xla", "splash", "cudnn"] = "auto"
    remat: Literal["auto", "none", "light", "full"] = "auto"
    gradient_accumulation: BatchSize | None = None
    checkpoint: CheckpointConfig = CheckpointConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    logging: LoggingConfig = LoggingConfig()
    token_cache: PathRef | None = None
    out_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    sweep: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_dotted)] = Field(default={})

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len([length for length in (self.steps, self.tokens, self.epochs, self.stages) if length]) != 1:
            raise ValueError("Give exactly one of `steps`, `tokens`, `epochs` and `stages`")
        if self.chat_template not in (None, *TEMPLATES) and "{" not in (self.chat_template or ""):
            raise ValueError(f"Set `chat_template` to one of {', '.join(TEMPLATES)}, or to Jinja text")
        if any(first > last for first, last in self.skip_steps):
            raise ValueError("Write each range of `skip_steps` as [first, last]")
        if self.lora and self.rope:
            raise ValueError("Remove `lora` or `rope`: an adapter cannot change its base's RoPE")
        if self.lora and self.restart:
            raise ValueError("Remove `restart`: `lora` starts a new adapter, or resumes one in its own output folder")
        if any(stage.tokens_per_step > MAX_TOKENS_PER_STEP for stage in self.shapes):
            raise ValueError(f"Keep batch_size x sequence_length within {MAX_TOKENS_PER_STEP:,} tokens")
        return self

    def skips(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.skip_steps)

    @property
    def changeable_keys(self) -> tuple[str, ...]:
        """The keys that may change between attempts with no amendment: the free ones, and the last budget."""
        return (*FREE_KEYS, *BUDGET_KEYS, *(f"stages.{len(self.stages) - 1}.{key}" for key in BUDGET_KEYS))

    @property
    def all_stages(self) -> list[StageConfig]:
        """The stages, each with its data and its batch shape stated. A run without `stages` has one."""
        stages = self.stages or [StageConfig.model_construct(steps=self.steps, tokens=self.tokens, epochs=self.epochs)]
        keys = ("data", "sequence_length", "batch_size")
        return [
            each.model_copy(update={key: getattr(each, key) or getattr(self, key) for key in keys}) for each in stages
        ]

    def at_stage(self, index: int) -> Self:
        """Returns the same run, with the data and the batch shape of one stage at the top level."""
        if not self.stages:
            return self
        stage = self.all_stages[index]
        own = {"data": stage.data, "sequence_length": stage.sequence_length, "batch_size": stage.batch_size}
        return self.model_copy(update=own | {"stages": self.all_stages})

    @property
    def shapes(self) -> list[Self]:
        """`at_stage` of each stage."""
        return [self.at_stage(index) for index in range(len(self.stages) or 1)]

    @property
    def longest_sequence(self) -> int:
        return max(stage.sequence_length for stage in self.shapes)

    @property
    def sources(self) -> list[DataSource]:
        """Those of all stages."""
        return [source for stage in self.shapes for source in stage.data]

    @property
    def sources_by_key(self) -> dict[str, DataSource]:
        """Each source as it is written, by the dotted key of its path."""
        lists = {"": self.data} | {f"stages.{index}.": stage.data or [] for index, stage in enumerate(self.stages)}
        return {f"{at}data.{index}.path": source for at, data in lists.items() for index, source in enumerate(data)}

    @property
    def changes_tokenizer_files(self) -> bool:
        """Whether the trained model may get a chat template or a stop token."""
        return bool(self.chat_template) or any(source.format == "chat" for source in self.sources)

    def mixes_by_size(self, stage: int) -> bool:
        """Whether a stage reads each source equally often, as `epochs` does unless the sources have weights."""
        return bool(self.all_stages[stage].epochs) and all(each.weight == 1 for each in self.at_stage(stage).data)

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.sequence_length
