"""Secrets taken out of prompts. An agent reads .env files and keys, and a study's database may be shared."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any

from autotune.secrets import TOKEN_SHAPE, Secrets, is_secret_name

MASK = "***"
_BASE64 = r"[A-Za-z0-9+/=]"
_BETWEEN = r"(?:(?!-----)[\s\S]){0,120}?"  # the lines of a key: headers, line numbers, or quotes of source code
# A header alone is only a mention. A key has a line of base64 after it, and may have been cut before its end.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----"
    rf"(?:\r?\n[ \t]*{_BASE64}{{8,}}(?=\r?\n|\Z)|{_BETWEEN}(?:{_BASE64}{{60,}}|MI{_BASE64}{{10,}}))+"
    rf"(?:{_BETWEEN}-----END [A-Z ]*PRIVATE KEY[A-Z ]*-----)?"
)
_TOKENS = (
    TOKEN_SHAPE.pattern.removeprefix(r"\b"),
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"(?:github_pat_|gl(?:pat|dt|rt)-|xox[abeoprs]-|AIza|GOCSPX-|ya29\.|[sr]k_live_|pypi-AgE|dckr_pat_)[\w-]{16,}",
    r"(?:npm_|gsk_|xai-|whsec_)[A-Za-z0-9]{32,}",
    r"SG\.[\w-]{22}\.[\w-]{43}",  # SendGrid
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}",  # a JSON web token
)
_SHAPES = re.compile(
    rf"(?:\b|(?<=\\[nrt]))(?:{'|'.join(_TOKENS)})"  # also after an escape, as in JSON that was cut short
    r"|(?:(?<=Bearer )|(?<=: Basic )|(?<=AccountKey=)|(?<=hooks\.slack\.com/services/))[\w.~+/=-]{12,}"
)
# A name that may be a secret's and what it is given, in a .env file, YAML, code or a piece of JSON.
_ASSIGNMENT = re.compile(
    r"(?:(?<=\\[nrt])|(?<![\w\\-]))(?P<name>[\w-]{0,48}(?i:token|secret|passw(?:or)?d|pass|key|credentials?))"
    r"""(?P<name_quote>\\?["'])?[ \t]?[=:][ \t]?(?P<quote>\\?["'])?(?P<value>[^\s"'\\]{6,})"""
)
_CODE = re.compile(r"[A-Za-z_.]+[,;:)]*|.*[(\[{$<].*")  # without quotes, a name or an expression and no literal
_STRING = r'"(?:[^"\\]|\\.)*+"'
_JSON_STRING = re.compile(rf"(?:(?P<key>{_STRING})\s*:\s*)?(?P<value>{_STRING})")


def without_credentials(value: Any, scrub: Callable[[str], str] = str) -> Any:
    """Return a JSON value with the text under each key that names a secret masked, and all other text scrubbed."""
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
        """Mask one text. If it is JSON, as tool arguments are, each string in it is masked and the layout is kept."""
        if text not in self._masked:
            self._masked[text] = _JSON_STRING.sub(self._mask_string, text) if _is_json(text) else self._mask_text(text)
        return self._masked[text]

    def _mask_string(self, match: re.Match[str]) -> str:
        value = json.loads(match["value"], strict=False)
        is_named = bool(value and match["key"]) and _names_secret(json.loads(match["key"], strict=False))
        masked = MASK if is_named else self._scrub(value)
        if masked == value:
            return match[0]
        return match[0].removesuffix(match["value"]) + json.dumps(masked, ensure_ascii=match["value"].isascii())

    def _mask_text(self, text: str) -> str:
        text = _SHAPES.sub(MASK, self._secrets.scrub(_PRIVATE_KEY.sub(MASK, text)))
        return _ASSIGNMENT.sub(_mask_value, text)


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, strict=False), dict | list | str)
    except (ValueError, RecursionError):
        return False


def _mask_value(match: re.Match[str]) -> str:
    name, value = match["name"], match["value"]
    opening = match[0].removesuffix(value)
    if match["name_quote"] and not match["quote"]:  # a number or a constant, as in JSON
        return match[0]
    is_literal = match["quote"] or (name.isupper() and opening.endswith(f"{name}=")) or not _CODE.fullmatch(value)
    return opening + MASK if _names_secret(name) and is_literal and not value.startswith("$") else match[0]


def _names_secret(name: str) -> bool:
    """Return whether a name is a secret's, also in camel case such as clientSecret."""
    return is_secret_name(re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name)) or name.lower() == "authorization"
