"""Which of the user's environment variables a job gets, and how secrets stay out of its logs and records."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from graft.core.redaction import redact

HIDDEN_SETTING = "GRAFT_SECRET_SETTING_"  # starts the name of a variable that holds a setting of the job
HIDDEN_SETUP = "GRAFT_SECRET_SETUP_"  # the same for a cluster file's `setup`, which only the controller needs
EXPECTED_CODE = "GRAFT_CODE_DIGEST"  # of the graft that a driver must be

# The job's config and its place on the cluster decide these. An inherited value would idle devices, or hang the job.
DEVICE_VARIABLES = frozenset(
    {
        *("JAX_PLATFORMS", "JAX_PLATFORM_NAME", "JAX_XLA_BACKEND", "JAX_BACKEND_TARGET", "JAX_DEFAULT_DEVICE"),
        *("JAX_CUDA_VISIBLE_DEVICES", "JAX_ROCM_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"),
        *("JAX_MOCK_GPU_TOPOLOGY", "JAX_SLICE_INDEX", "JAX_PARTITION_INDEX"),
        *("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_PORT", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"),
        *("MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID", "MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_PORT"),
    }
)


@dataclass(frozen=True)
class Service:
    """The variables of a service's client, by how their names start."""

    settings: tuple[str, ...]
    credentials: tuple[str, ...]  # the only secret ones that a job may get


SERVICES = {  # by the protocol of their URLs
    "hf": Service(("HF_",), ("HF_TOKEN", "HF_ENDPOINT")),
    "gs": Service(("GOOGLE_", "STORAGE_EMULATOR_"), ("FSSPEC_GS", "FSSPEC_GCS", "GOOGLE_AUTH_TOKEN")),
    "s3": Service(("AWS_",), ("FSSPEC_S3", "AWS_ACCESS_KEY_ID", "AWS_SECRET_", "AWS_SESSION_", "AWS_ENDPOINT_")),
    "http": Service((), ("FSSPEC_HTTP",)),
    "https": Service((), ("FSSPEC_HTTP",)),
    "wandb": Service(("WANDB_",), ("WANDB_API_KEY", "WANDB_BASE_URL")),
}

_TUNING = ("JAX_", "XLA_", "LIBTPU_", "NCCL_", "GCSFS_", "TENSORSTORE_", "GRAFT_SCRATCH")
_ACCOUNTS = ("FSSPEC_", *(prefix for service in SERVICES.values() for prefix in service.settings))
_SECRET_WORDS = ("TOKEN", "KEY", "SECRET", "PASSWORD", "CREDENTIALS")
_SECRET_NAME = re.compile(r"PASSW|SECRET|APIKEY|(^|_)(TOKEN|KEY|CREDENTIALS)(_|$)|TOKEN$|_(PAT|PWD|PASS)$")
_FOR_SCHEDULER = re.compile(r"^(SLURM|SBATCH)_|_proxy$", re.IGNORECASE)
_NO_SECRETS = {"", "0", "1", "true", "false", "yes", "on", "anon", "anonymous", "cache", "cloud", "google_default"}
_SHORTEST_SECRET = 8
_GOOGLE_KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"


def settings() -> dict[str, str]:
    """Returns the variables that tune JAX and storage. They may be shown."""
    return {name: value for name, value in _needed(()).items() if not _is_path(name, value)}


def secrets(services: Collection[str]) -> dict[str, str]:
    """Returns the variables of these services, with the token that `hf auth login` saved if the Hub is one of them."""
    needed = _needed(services).items()
    found = {name: value for name, value in needed if name.startswith(_ACCOUNTS) and not _is_path(name, value)}
    if "hf" in services:
        from huggingface_hub import get_token

        if token := get_token():
            found["HF_TOKEN"] = token
    return found


def path_variables(services: Collection[str]) -> dict[str, str]:
    """Returns the variables that hold a path, such as HF_HOME, which is valid on a shared disk and nowhere else."""
    return {name: os.path.abspath(value) for name, value in _needed(services).items() if _is_path(name, value)}


def for_workers(services: Collection[str]) -> dict[str, str]:
    """Returns the variables that a driver passes on to its workers."""
    return _needed(services)


def for_scheduler(setup: str) -> dict[str, str]:
    """Returns this process's variables for a scheduler that hands them all to the job.

    Credentials are left out, unless the shell lines in `setup` name them or they are the scheduler's own or a proxy's.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if name not in DEVICE_VARIABLES
        and (not is_credential(name, value) or name in setup or _FOR_SCHEDULER.search(name))
    }


def is_credential(name: str, value: str) -> bool:
    """Whether the variable may give access to an account, by its name or by a URL in it."""
    return _holds_a_login(name, value) or redact(value) != value


def set_variables(variables: dict[str, str]) -> None:
    """Adds variables to this process's environment."""
    from fsspec.config import conf, set_conf_env

    os.environ.update(variables)
    set_conf_env(conf)  # fsspec read its variables when it was imported


def redact_secrets(value: Any) -> Any:
    """Hides the secrets in a text, or in each text of a JSON value. A token is replaced by its variable's name."""
    tokens = {
        name: token
        for name, token in os.environ.copy().items()
        if name.startswith((*_ACCOUNTS, "RAY_")) and len(token) >= _SHORTEST_SECRET and _holds_a_login(name, token)
    }

    def redact_text(text: str) -> str:
        for name, token in tokens.items():
            text = text.replace(token, f"<{name}>")
        return redact(text)

    return _map_texts(value, redact_text)


def hide_secrets(value: Any, prefix: str = HIDDEN_SETTING) -> tuple[Any, dict[str, str]]:
    """Moves each text of a JSON value that holds a secret, such as a signed URL, into a variable.

    Returns the value with `<VARIABLE>` in their places, which may be stored, and the variables.
    """
    names: dict[str, str] = {}

    def hide(text: str) -> str:
        if redact_secrets(text) == text:
            return text
        return f"<{names.setdefault(text, f'{prefix}{len(names) + 1}')}>"

    return _map_texts(value, hide), {name: text for text, name in names.items()}


def restore_secrets(value: Any, variables: Mapping[str, str]) -> tuple[Any, list[str]]:
    """Undoes `hide_secrets`. Also returns the names of the variables that it would need and are not set."""
    missing = []

    def restore(text: str) -> str:
        name = text[1:-1]
        if text != f"<{name}>" or not name.startswith((HIDDEN_SETTING, HIDDEN_SETUP)):
            return text
        if name not in variables:
            missing.append(name)
        return variables.get(name, text)

    return _map_texts(value, restore), missing


def _needed(services: Collection[str]) -> dict[str, str]:
    """Returns the tuning variables, and those of these services."""
    used = [SERVICES[name] for name in services if name in SERVICES]
    shown = (*_TUNING, *(prefix for service in used for prefix in service.settings))
    credentials = tuple(prefix for service in used for prefix in service.credentials)
    return {
        name: value
        for name, value in os.environ.items()
        if name not in DEVICE_VARIABLES
        and (name.startswith(credentials) or (name.startswith(shown) and not is_credential(name, value)))
    }


def _holds_a_login(name: str, value: str) -> bool:
    if value.lower() in _NO_SECRETS or _is_path(name, value):
        return False
    is_json = name.startswith("FSSPEC_") and value.lstrip().startswith("{")  # all of a client's options
    return is_json or bool(_SECRET_NAME.search(name.upper()))


def _is_path(name: str, value: str) -> bool:
    if name == _GOOGLE_KEY_FILE:  # often written as ./key.json
        return os.path.isabs(value) or os.path.isfile(value)
    return os.path.isabs(value) and not name.endswith(_SECRET_WORDS)  # an AWS key may start with a slash


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
