"""Secrets live in memory only. Everything stored or shown refers to one as `${NAME}`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from urllib.parse import quote

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASS|PAT|APIKEY|CREDENTIALS?|(API|ACCESS|SECRET|PRIVATE|AUTH)_KEY)$|^PGPASSWORD$"
)
# Token shapes that are recognised under any name.
TOKEN_SHAPE = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|(?:sk|nvapi)-[A-Za-z0-9_-]{20,})")
# These two also meet JSON whose strings were masked one by one, and must leave it JSON.
_URL_PASSWORD = re.compile(r'(?<=://)([^/\s:@"]*):(?!\d*/)(?:(?!"[,:}\]])\S){0,256}@')
_QUERY_SECRET = re.compile(
    r"([?&](?:password|sslpassword|token|access_token|api_key)=)(?!\*\*\*)[^&\s]+", re.IGNORECASE
)
REFERENCE = re.compile(r"\$\{(\w+)\}")
# Replacing a shorter value, such as the customary API key "EMPTY", would mangle ordinary text.
SHORTEST_SECRET = 6


def is_secret_name(name: str) -> bool:
    """Whether a variable, key or flag of this name holds a secret: HF_TOKEN does, MAX_TOKENS does not."""
    return bool(_SECRET_NAME.search(name.lstrip("-").replace("-", "_").upper()))


def hide_password(text: str) -> str:
    """`text` with the credentials of any URL in it masked."""
    return _QUERY_SECRET.sub(r"\1***", _URL_PASSWORD.sub(r"\1:***@", text))


class Secrets:
    """The secrets of the environment, and those lifted out of recipes, which take precedence."""

    def __init__(self, lifted: Mapping[str, str] | None = None) -> None:
        ambient = {name: value for name, value in os.environ.items() if value and is_secret_name(name)}
        self._values = {**ambient, **(lifted or {})}
        spellings = {
            spelling: name
            for name, value in [*ambient.items(), *self._values.items()]
            for spelling in (value, quote(value, safe=""))
            if len(value) >= SHORTEST_SECRET
        }
        self._longest_first = sorted(spellings.items(), key=lambda pair: -len(pair[0]))

    def get(self, name: str) -> str | None:
        return self._values.get(name) or os.environ.get(name)

    def reveal(self, text: str) -> str:
        """`text` with each known `${NAME}` filled in, for handing to a server."""
        return REFERENCE.sub(lambda match: self.get(match[1]) or match[0], text)

    def scrub(self, text: str) -> str:
        """`text` made safe to store or show."""
        for value, name in self._longest_first:
            text = text.replace(value, f"${{{name}}}")
        return hide_password(TOKEN_SHAPE.sub("***", text))
