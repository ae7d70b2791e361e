"""mergekit's command-line flags, as hidden options of `graft merge`, so that a pasted command runs."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer


@dataclass
class MergekitFlags:
    """What the given flags amount to."""

    settings: dict[str, str | bool] = field(default_factory=dict)  # config keys
    warnings: list[str] = field(default_factory=list)


def given_flags(context: typer.Context) -> MergekitFlags:
    """Returns the mergekit flags on the command line."""
    return context.meta.setdefault(__name__, MergekitFlags())


def hidden_options() -> list[Any]:
    """Returns the options to add to a command. They reach it through `given_flags`, not as arguments."""
    app = typer.Typer(add_completion=False)
    app.command()(_declare)
    return typer.main.get_command(app).params


def _sets(key: str, *names: str, to: str | None = None) -> Any:
    """Declares a flag that sets a config key, to its own value or else to `to`."""

    def store(context: typer.Context, value: Any) -> None:
        if value is None:
            return
        if key == "max_shard_size":
            value = re.sub(r"(?<=\d)[bB]$", "G", value)  # to mergekit, 5B is five billion
        given_flags(context).settings[key] = to or value

    return typer.Option(*names, callback=store, hidden=True, expose_value=False)


def _ignored(reason: str, *names: str, count: bool = False) -> Any:
    """Declares a flag that has no effect, and warns with the reason."""

    def warn(context: typer.Context, param: typer.CallbackParam, value: Any) -> None:
        if value != param.default:
            name = param.secondary_opts[0] if value is False else param.opts[0]
            given_flags(context).warnings.append(f"{name} has no effect: {reason}.")

    return typer.Option(*names, callback=warn, count=count, hidden=True, expose_value=False)


_ON_CPU = "graft merges on the CPU"
_STREAMS = "graft always streams tensors"
_ADAPTERS = "graft applies adapters in float32 as it reads"
_ONE_LOG_LEVEL = "graft has one log level"

Switch = bool | None  # typer accepts both --name and --no-name
Value = str | None


def _declare(
    out_shard_size: Annotated[Value, _sets("max_shard_size")] = None,
    random_seed: Annotated[Value, _sets("seed")] = None,
    num_threads: Annotated[Value, _sets("threads", "--num-threads", "-j")] = None,
    copy_tokenizer: Annotated[Switch, _sets("copy_tokenizer")] = None,
    write_model_card: Annotated[Switch, _sets("write_model_card")] = None,
    allow_crimes: Annotated[Switch, _sets("allow_mixed_architectures")] = None,
    unsafe_truncate_embeddings: Annotated[Switch, _sets("truncate_embeddings")] = None,
    tensor_union: Annotated[Switch, _sets("unshared_tensors", "--tensor-union", to="keep")] = None,
    tensor_intersection: Annotated[Switch, _sets("unshared_tensors", "--tensor-intersection", to="drop")] = None,
    cuda: Annotated[Switch, _ignored(_ON_CPU)] = None,
    device: Annotated[Value, _ignored(_ON_CPU)] = None,
    multi_gpu: Annotated[Switch, _ignored(_ON_CPU)] = None,
    gpu_rich: Annotated[Switch, _ignored(_ON_CPU)] = None,
    read_to_gpu: Annotated[Switch, _ignored(_ON_CPU)] = None,
    low_cpu_memory: Annotated[Switch, _ignored(_STREAMS)] = None,
    lazy_unpickle: Annotated[Switch, _ignored(_STREAMS)] = None,
    clone_tensors: Annotated[Switch, _ignored(_STREAMS)] = None,
    async_write: Annotated[Switch, _ignored(_STREAMS)] = None,
    lora_merge_cache: Annotated[Value, _ignored(_ADAPTERS)] = None,
    lora_merge_dtype: Annotated[Value, _ignored(_ADAPTERS)] = None,
    v: Annotated[int, _ignored(_ONE_LOG_LEVEL, "-v", count=True)] = 0,
    verbose: Annotated[Switch, _ignored(_ONE_LOG_LEVEL)] = None,
    no_quiet: Annotated[Switch, _ignored("it is the default", "--no-quiet")] = None,
    trust_remote_code: Annotated[Switch, _ignored("graft never runs a model's code, and needs none")] = None,
    safe_serialization: Annotated[Switch, _ignored("graft always writes safetensors")] = None,
    lazy: Annotated[Switch, _ignored("graft always keeps finished merges")] = None,
    write_threads: Annotated[Value, _ignored("graft writes from the threads that merge")] = None,
    transformers_cache: Annotated[Value, _ignored("graft finds the Hub cache by HF_HOME or HF_HUB_CACHE")] = None,
) -> None:
    """Declares the flags in its signature. It is never called."""
