"""Secrets taken out of prompts. An agent reads .env files and keys, and a study's database may be shared."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from autotune.secrets import Secrets, is_secret_name

MASK = "***"
_SHAPES = re.compile(
    # One with no end stops at a quote, which may close the argument of a tool call.
    r'-----BEGIN [A-Z ]*PRIVATE KEY-----(?:(?s:.*?)-----END [A-Z ]*PRIVATE KEY-----|[^"]*?(?=\\*"|\Z))'
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"  # AWS
    r"|\b(?:github_pat_|glpat-|xox[abprs]-|AIza|[sr]k_live_)[\w-]{16,}"  # GitHub, GitLab, Slack, Google, Stripe
    r"|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}"  # a JSON web token
    r"|(?<=Bearer )[\w.~+/=-]{12,}"
)
# A name that may be a secret's and what it is given, in a .env file, YAML, JSON or code.
_ASSIGNMENT = re.compile(
    r"(?<![\w-])(?P<name>[\w-]{0,48}(?i:token|secret|passw(?:or)?d|pass|key|credentials?))"
    r"""\\?["']?[ \t]?[=:][ \t]?(?P<quote>\\?["'])?(?P<value>[^\s"'\\]{6,})"""
)
_CODE = re.compile(r"[A-Za-z_.]+[,;:)]*|.*[(\[{$<].*")  # without quotes, a name or an expression and no literal


def without_credentials(value: Any, scrub: Callable[[str], str] = str) -> Any:
    """A JSON value with the text under each key that names a secret masked, and all other text scrubbed."""
    if isinstance(value, dict):
        return {
            key: MASK if isinstance(inner, str) and _names_secret(key) else without_credentials(inner, scrub)
            for key, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_credentials(inner, scrub) for inner in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # Python reads NaN as JSON, and nothing else does
    return scrub(value) if isinstance(value, str) else value


class Masker:
    """Masks the secrets of the environment, and whatever has the shape or the name of one."""

    def __init__(self) -> None:
        self._secrets = Secrets()
        self._masked: dict[str, str] = {}  # a conversation holds the same text many times

    def __call__(self, value: Any) -> Any:
        return without_credentials(value, self._scrub)

    def _scrub(self, text: str) -> str:
        if text not in self._masked:
            self._masked[text] = _ASSIGNMENT.sub(_mask_value, _SHAPES.sub(MASK, self._secrets.scrub(text)))
        return self._masked[text]


def _mask_value(match: re.Match[str]) -> str:
    name, value = match["name"], match["value"]
    opening = match[0].removesuffix(value)
    is_literal = match["quote"] or (name.isupper() and opening.endswith(f"{name}=")) or not _CODE.fullmatch(value)
    return opening + MASK if is_secret_name(name) and is_literal and not value.startswith("$") else match[0]


def _names_secret(name: str) -> bool:
    return is_secret_name(name) or name.lower() == "authorization"
