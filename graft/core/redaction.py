"""Hides the secrets that URLs carry, for messages, logs and records."""

import re
from typing import Any

HIDDEN = "***"

_URL = re.compile(r"""(?<=\w)://[^\s"<>\\]+""")
# A name with a password, which in an AWS key may hold slashes. Digits and a slash after the colon are a port.
_PASSWORD = re.compile(r"^://(?:[^/?]*:[^/]*|[^/:@?]+:(?!\d+/)[^@]*)@")
_WEB_TOKEN = re.compile(r"""\b(https?://)[^\s"<>\\/?]+@""")  # a web address may carry a token as its name
_PARAMETER = re.compile(r"(?<=[?&])([\w.%-]+)=([^&]*[^&.,:;')\]`])")  # without the punctuation that follows a URL
_PUBLIC_PARAMETERS = {"alt", "dl", "download", "project", "raw", "revision"}


def redact(text: str) -> str:
    """Replaces the login of each URL in the text, and the values in its query, such as a signature, with `***`."""
    if "://" not in text:
        return text
    return _WEB_TOKEN.sub(rf"\1{HIDDEN}@", _URL.sub(_redact_url, text))


def redact_json(value: Any) -> Any:
    """Returns a copy of a JSON value with each key and text redacted."""
    if isinstance(value, dict):
        return {redact_json(key): redact_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_json(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _redact_url(url: re.Match[str]) -> str:
    def hide(parameter: re.Match[str]) -> str:
        return parameter[0] if parameter[1] in _PUBLIC_PARAMETERS else f"{parameter[1]}={HIDDEN}"

    return _PARAMETER.sub(hide, _PASSWORD.sub(f"://{HIDDEN}@", url[0]))
