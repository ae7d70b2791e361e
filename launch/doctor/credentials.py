"""Where each service's client will find its credentials. Only their locations are shown, and no service is asked."""

import json
import os
from pathlib import Path

from graft.core.errors import InputError, Problems


def find_credentials(problems: Problems) -> dict[str, str | None]:
    """Finds each service's credentials. None is fine: public models need none, and a cloud VM has its own account."""
    found: dict[str, str | None] = {}
    for service, find in {"Hub": _hub, "Google": _google, "AWS": _aws}.items():
        found[service] = None
        with problems.checking():
            found[service] = find()
    return found


def _hub() -> str | None:
    from huggingface_hub.constants import HF_TOKEN_PATH

    if variable := next(filter(os.environ.get, ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")), None):
        place, token = variable, os.fsencode(os.environ[variable]).strip()
    elif os.path.isfile(HF_TOKEN_PATH):
        place, token = HF_TOKEN_PATH, Path(HF_TOKEN_PATH).read_bytes().strip()
    else:
        return None
    if not token.isascii() or any(mark in token for mark in b" \"'\n"):
        cause = f"The Hub token in {place} holds quotes, spaces or other stray characters."
        raise InputError(cause, "Give the token alone, or run `hf auth login`.")
    return place if token else None


def _google() -> str | None:
    fix = "Point GOOGLE_APPLICATION_CREDENTIALS at a key file, or run `gcloud auth application-default login`."
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config" / "gcloud")
    file = named or str(gcloud / "application_default_credentials.json")
    if not os.path.isfile(file):
        if named:  # not quoted, since people paste the key itself there
            raise InputError("GOOGLE_APPLICATION_CREDENTIALS does not name a file.", fix)
        return None
    try:
        json.loads(Path(file).read_text(encoding="utf-8"))["type"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"Google's clients cannot read {file} as credentials.", fix) from None
    return file


def _aws() -> str | None:
    pair = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    if given := [name for name in pair if os.environ.get(name)]:
        if len(given) == 1:
            raise InputError(f"Of {' and '.join(pair)}, only {given[0]} is set.", "Set both, or neither.")
        return pair[0]
    usual = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    files = (os.path.expanduser(os.environ.get(name, file)) for name, file in usual.items())
    return next(filter(os.path.isfile, files), None)
