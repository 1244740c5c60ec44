"""Keeping credentials out of everything that is shown or stored."""

import re
from collections.abc import Iterator, Mapping

_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
# Azure has a container's name where other services have a user's.
_CONTAINER = re.compile(r"\b(abfss?|az)://[a-z0-9-]+@")
_QUERY = re.compile(r"\?[^\s'\"/]*=[^\s'\"]*")
_HARMLESS = re.compile(r"endpoint_url|region_name|project|account_name|profile|host|protocol")
_SHORTEST_SECRET = 4


def without_credentials(text: str) -> str:
    """Drop the user, password and query from each URL in a text."""
    text = _QUERY.sub("", text)
    return text if _CONTAINER.match(text) else _PASSWORD.sub("", text)


def redact(text: str, options: object) -> str:
    """Clean what a client library says, which may quote any of its options."""
    for secret in sorted(_secrets(options), key=len, reverse=True):
        text = text.replace(secret, "***")
    return without_credentials(text)


def _secrets(options: object) -> Iterator[str]:
    if isinstance(options, str) and len(options) >= _SHORTEST_SECRET:
        yield options
    elif isinstance(options, Mapping):
        for name, value in options.items():
            yield from () if _HARMLESS.fullmatch(str(name)) else _secrets(value)
    elif isinstance(options, list | tuple):
        for value in options:
            yield from _secrets(value)
