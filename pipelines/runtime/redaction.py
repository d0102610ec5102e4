"""Removal of the credentials in URIs from text that is printed or stored.

In free text, the end of a password that contains a space or a quote cannot be found. The URIs that the user gave are
therefore registered, and their credentials are matched literally.
"""

import os
import re
from collections.abc import Iterable
from typing import Any, TextIO
from urllib.parse import unquote

_MASK = "***"
_URI_VARIABLES = ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")

_SCHEME = re.compile(r"(?P<scheme>[\w+.-]+):/+")
_QUERY = re.compile(r"[?#;].*", re.DOTALL)
# A password may contain "/" and "@". A bucket name has neither ":" nor "@", so s3://bucket/a@2x.png does not match.
_USER_INFO_IN_TEXT = re.compile(r"://[^/\s:@]*(?:[:@]\S*)?@")
_SECRET_PARAMETER_IN_TEXT = re.compile(
    r"([?&;#][\w.-]*(?:pass|pwd|secret|token|key|sig|auth|credential|odbc_connect)[\w.-]*=)\S+", re.IGNORECASE
)

_masks_by_secret: dict[str, str] = {}


def has_credentials(uri: str) -> bool:
    """Whether `uri` has user information or a query. Any query parameter may be a secret."""
    return bool(_find_secrets(uri))


def register_uris(uris: Iterable[str]) -> None:
    """Make `redact_credentials` remove the credentials of `uris`, whatever characters they contain."""
    for uri in uris:
        _masks_by_secret.update(_find_secrets(uri))


def redact_credentials(text: str) -> str:
    """Replace the user information and the secret query parameters of every URI in `text` with asterisks."""
    register_uris(os.environ.get(name, "") for name in _URI_VARIABLES)
    for secret in sorted(_masks_by_secret, key=len, reverse=True):
        text = text.replace(secret, _masks_by_secret[secret])
    text = _SECRET_PARAMETER_IN_TEXT.sub(rf"\1{_MASK}", text)
    return _USER_INFO_IN_TEXT.sub(f"://{_MASK}@", text)


def redact_library_error(error: BaseException, uri: str) -> str:
    """Return the message of an error about `uri` without any word of its credentials.

    A library that splits `uri` at a delimiter inside the password reports the parts as a host, a port or a path.
    """
    secrets = " ".join(_find_secrets(uri))
    secret_words = set(re.findall(r"[^\W_]+", f"{secrets} {unquote(secrets)}".lower()))

    def redact_word(match: re.Match[str]) -> str:
        word = match["word"]
        return _MASK if word and word.lower() in secret_words else match[0]

    return re.sub(r"%[0-9A-F]{2}|(?P<word>[^\W_]+)", redact_word, redact_credentials(str(error)))


class RedactingStream:
    """Wraps a text stream, so that tracebacks and the logs of libraries are redacted too."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact_credentials(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _find_secrets(uri: str) -> dict[str, str]:
    """Return the parts of `uri` that may be secret, each with its replacement. The scheme may be missing."""
    prefix = _SCHEME.match(uri)
    scheme, remainder = (prefix["scheme"].lower(), uri[prefix.end() :]) if prefix else ("", uri)
    if scheme in ("sqlite", "file") or uri.startswith(("/", ".")):
        return {}
    user_info = remainder[: remainder.rfind("@") + 1]
    query = match[0] if (match := _QUERY.search(remainder)) else ""
    if scheme == "s3":  # "@" and "?" are valid in an object's key
        user_info = user_info if re.match(r"[^/]*[:@]", remainder) else ""
        query = query if re.search(r"[?#;&][\w.-]+=", query) else ""

    if len(user_info) + len(query) > len(remainder):  # they overlap, so the host cannot be told from a secret
        return {remainder: _MASK}
    masks = {}
    if user_info:
        anchor = "" if ":" in user_info or not prefix else prefix[0]  # a bare "NAME@" also occurs in models:/NAME@ALIAS
        masks[anchor + user_info] = f"{anchor}{_MASK}@"
    if len(query) > 1:
        masks[query.rstrip("/")] = query[0] + _MASK
    return masks
