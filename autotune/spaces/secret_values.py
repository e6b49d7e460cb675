"""Secrets in the values of knobs. Settings are stored and shown, so they hold only `${NAME}` references."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from autotune.engines.values import truth
from autotune.launch import Launch
from autotune.recipes.read.secret_references import secret_variable
from autotune.recipes.text.shell import quote
from autotune.secrets import REFERENCE, TOKEN_SHAPE, hide_password, is_secret_name

# A key and its value inside a longer value: in JSON, in a Python dict, or as KEY=VALUE.
_MEMBER = re.compile(
    r"""(?P<key>[\w.-]+)(?:["']\s*:\s*\[?\s*(?P<quote>["'])|=)(?P<value>(?(quote).*?(?<!\\)|[^\s,;&"']*))"""
    r"""(?(quote)(?P=quote))"""
)


def _variable(key: str) -> str | None:
    """Return the variable that stands for the value of this key or knob, if its name says that it is a secret."""
    name = key.rpartition(".")[2]
    return "AUTHORIZATION_SECRET" if name.lower().endswith("authorization") else secret_variable(name)


def _is_secret(key: str, value: str) -> bool:
    return bool(_variable(key) and value) and not REFERENCE.search(value) and truth(value) is None


def holds_secret(name: str, text: str) -> bool:
    """Tell whether the value of this knob is a secret or has one inside it."""
    if REFERENCE.fullmatch(text):
        return False
    inside = any(_is_secret(member["key"], member["value"]) for member in _MEMBER.finditer(text))
    return inside or _is_secret(name, text) or bool(TOKEN_SHAPE.search(text)) or hide_password(text) != text


def lift_secrets(sets: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Replace each secret in `--set` values by a reference, and return the values and the secrets by name."""
    lifted: dict[str, str] = {}

    def reference(key: str, secret: str) -> str:
        variable = _variable(key) or "KNOB_SECRET"  # only a reference under such a name is filled in for the server
        while lifted.setdefault(variable, secret) != secret:
            variable = f"OTHER_{variable}"
        return f"${{{variable}}}"

    def lift_member(member: re.Match[str]) -> str:
        if not _is_secret(member["key"], member["value"]) and not TOKEN_SHAPE.search(member["value"]):
            return member[0]
        start, end = (at - member.start() for at in member.span("value"))
        return member[0][:start] + reference(member["key"], member["value"]) + member[0][end:]

    safe = {}
    for name, text in sets.items():
        is_unset = text.strip().lower() in ("unset", "null")
        if not text.startswith("$") and not is_unset and (_is_secret(name, text) or TOKEN_SHAPE.fullmatch(text)):
            safe[name] = reference(name, text)
        else:
            safe[name] = _MEMBER.sub(lift_member, text)
    return safe, lifted


def with_live_references(recipe: Launch, edited: Launch) -> Launch:
    """Return `edited`, marked so that the shell fills in the references that knobs have brought."""
    spellings, secrets = dict(edited.shell_words), dict.fromkeys(edited.secrets)
    for word in set(edited.argv) - set(recipe.argv):
        is_whole = bool(REFERENCE.fullmatch(word))
        if names := [name for name in REFERENCE.findall(word) if is_whole or is_secret_name(name)]:
            spellings.setdefault(word, quote(word, every_reference=is_whole))
            secrets |= dict.fromkeys(names)
    return replace(edited, shell_words=spellings, secrets=tuple(secrets))
