"""A recipe's YAML as checked data, merged over the recipes that it includes."""

from __future__ import annotations

import re
from typing import Any

from autotune.errors import InputError
from autotune.files import load_yaml
from autotune.records import Source

Document = dict[Any, Any]

LIMIT_INCLUDES = 8
_TEXT = ((str,), "text")
_MAPPING = ((dict,), "a mapping of NAME: value lines")
_STEPS = ((list, str, dict), "a list")
_COUNT = ((int, str), "a whole number")
_FOUND: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "model": _TEXT,
    "container": _TEXT,
    "runtime": _TEXT,
    "include": _TEXT,
    "command": ((str,), "text, written under `command: |`"),
    "defaults": _MAPPING,
    "env": _MAPPING,
    "executor_config": _MAPPING,
    "mods": ((list, str), "a list of folders"),
    "overrides": ((list,), "a list of `when:` entries"),
    "pre_exec": _STEPS,
    "post_exec": _STEPS,
    "post_commands": _STEPS,
    "min_nodes": _COUNT,
    "max_nodes": _COUNT,
}


def parse(text: str, origin: str) -> Document:
    """One file's own keys."""
    try:
        data = load_yaml(text, origin)
    except InputError:
        if re.search(r"(?m)^\s*[\w-]+:( |$)", text):
            raise
        data = text
    if not isinstance(data, dict) or not data.keys() & {"command", "model", "include"}:
        raise InputError(f"{origin} {_what_it_is(data)}")
    _check_kinds(data, origin)
    for index, layer in enumerate(data.get("overrides") or ()):
        if not isinstance(layer, dict) or not isinstance(layer.get("when"), dict):
            raise InputError(f"{origin}: entry {index + 1} of `overrides` has no `when:` mapping. Add its condition.")
        _check_kinds(layer, f"{origin}, entry {index + 1} of `overrides`")
    return data


def _what_it_is(data: object) -> str:
    fix = "Give a recipe, a Compose file, a script or a server's command; or start the server and give container:NAME."
    if data is None:
        return f"is empty. {fix}"
    if isinstance(data, dict) and "recipe" in data:
        return "is a study file. Give the recipe that it names, or use `autotune study plan`."
    return f"is not a recipe: it has no `command` or `model` key, and starts no server that autotune knows. {fix}"


def _check_kinds(data: Document, origin: str) -> None:
    for key, (kinds, wanted) in _KINDS.items():
        if data.get(key) is not None and not isinstance(data[key], kinds):
            found = _FOUND.get(type(data[key]), "a number or a switch")
            raise InputError(f"{origin}: `{key}` is {found}, but must be {wanted}. Rewrite it that way.")
    for name, value in (data.get("env") or {}).items():
        if isinstance(value, dict | list) or not re.fullmatch(r"[^\s=]+", str(name)):
            raise InputError(f"{origin}: `env.{name}` must be a name with a single value. Quote the value.")


def merged(source: Source) -> Document:
    """The recipe over everything that it includes."""
    chain = [parse(source.text, source.origin)]
    while reference := chain[-1].get("include"):
        if reference not in source.includes or len(chain) > LIMIT_INCLUDES:
            raise InputError(f"{source.origin}: `include: {reference}` was not read with it. Read the recipe again.")
        base = parse(source.includes[reference], reference)
        if reference.startswith("@") and base.get("mods"):
            scope = reference.partition("/")[0]
            base["mods"] = [mod if str(mod).startswith("@") else f"{scope}/{mod}" for mod in listed(base["mods"])]
        chain.append(base)
    data = chain.pop()
    for outer in reversed(chain):
        layers = [*(data.get("overrides") or ()), *(outer.get("overrides") or ())]
        data = _over(data, outer) | ({"overrides": layers} if layers else {})
    return {key: value for key, value in data.items() if key != "include"}


def _over(base: Document, outer: Document, *, whole_values: bool = False) -> Document:
    result = dict(base)
    for key, value in outer.items():
        if value is None:
            result.pop(key, None)
        elif not whole_values and isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = _over(result[key], value, whole_values=key in ("defaults", "env"))
        else:
            result[key] = value
    return result


def listed(value: object) -> list[Any]:
    """A list that may have been written as its only item."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
