"""Which of the user's environment variables are passed on to a job, and which of them must never be shown."""

import os

# The rest, such as which devices a node has, are the node's own.
_SETTINGS = ("JAX_", "XLA_", "LIBTPU_", "NCCL_", "GCSFS_", "TENSORSTORE_")
_ACCOUNTS = ("HF_", "AWS_", "GOOGLE_", "STORAGE_EMULATOR_", "FSSPEC_", "WANDB_")
_SECRET_ENDINGS = ("TOKEN", "KEY", "SECRET", "PASSWORD")
_SHORTEST_SECRET = 8
_GOOGLE_KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"


def forwarded() -> dict[str, str]:
    """All the variables that are passed on."""
    return {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS + _ACCOUNTS)}


def path_variables() -> dict[str, str]:
    """The variables that hold a path, such as HF_HOME, which is valid on a shared disk but not on a cloud machine."""
    paths = {name: value for name, value in forwarded().items() if os.path.isabs(value) and not _is_secret(name)}
    if os.path.isfile(key := os.environ.get(_GOOGLE_KEY_FILE, "")):  # often written as ./key.json
        paths[_GOOGLE_KEY_FILE] = os.path.abspath(key)
    return paths


def settings() -> dict[str, str]:
    """The variables that may be shown."""
    return _with_prefix(_SETTINGS)


def secrets() -> dict[str, str]:
    """The variables that concern an account, with the token that `hf auth login` saved."""
    from huggingface_hub import get_token

    return _with_prefix(_ACCOUNTS) | ({"HF_TOKEN": token} if (token := get_token()) else {})


def set_variables(variables: dict[str, str]) -> None:
    """Adds variables to this process's environment."""
    from fsspec.config import conf, set_conf_env

    os.environ.update(variables)
    set_conf_env(conf)  # fsspec read its variables when it was imported


def redact_secrets(text: str) -> str:
    """Replaces each token in the text with its variable's name. A library's error may quote one."""
    for name, value in os.environ.copy().items():
        if _is_secret(name) and len(value) >= _SHORTEST_SECRET and name.startswith((*_ACCOUNTS, "RAY_")):
            text = text.replace(value, f"<{name}>")
    return text


def _with_prefix(prefixes: tuple[str, ...]) -> dict[str, str]:
    paths = path_variables()
    return {name: value for name, value in forwarded().items() if name.startswith(prefixes) and name not in paths}


def _is_secret(name: str) -> bool:
    return name.endswith(_SECRET_ENDINGS)
