"""Hides the secrets that URLs carry, for messages, logs and records."""

import re
import zlib
from typing import Any

HIDDEN = "***"

_URL = re.compile(r"""(?<=\w)://[^\s"<>\\]+""")
# A name with a password, which in an AWS key may hold slashes. Digits and a slash after the colon are a port.
_PASSWORD = re.compile(r"^://(?:[^/?]*:[^/]*|[^/:@?]+:(?!\d+/)[^@]*)@")
_WEB_TOKEN = re.compile(r"""\b(https?://)[^\s"<>\\/?]+@""")  # a web address may carry a token as its name
_PARAMETER = re.compile(r"(?<=[?&])([\w.%-]+)=([^&]*[^&.,:;')\]`])")  # without the punctuation that follows a URL
_PUBLIC_PARAMETERS = {"alt", "dl", "download", "project", "raw", "revision"}
# The parts of a signed link, which change when it is renewed.
_SIGNING = re.compile(r"sig|token|key|secret|pass|auth|credential|expire|policy|^x-|^s[tev]$|^sk\w+$", re.IGNORECASE)


def redact(text: str) -> str:
    """Replaces the login of each URL in the text, and the values in its query, such as a signature, with `***`.

    A value that may choose the file, such as a version, also gets a short checksum, so that two such URLs still differ.
    """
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
        name, value = parameter.groups()
        if name in _PUBLIC_PARAMETERS or value.startswith(HIDDEN):
            return parameter[0]
        checksum = "" if _SIGNING.search(name) else f"{zlib.crc32(value.encode(errors='replace')) >> 16:04x}"
        return f"{name}={HIDDEN}{checksum}"

    return _PARAMETER.sub(hide, _PASSWORD.sub(f"://{HIDDEN}@", url[0]))
