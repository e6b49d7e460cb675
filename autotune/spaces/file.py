"""The space format: which knobs a file asks for, before a recipe has any say."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from autotune.engines import known_engines
from autotune.engines.base import ENV, SPECULATIVE
from autotune.engines.named import DTYPE, method_name
from autotune.engines.values import NUMBER, typed
from autotune.errors import InputError
from autotune.files import load_yaml, read_text, repair_yaml
from autotune.space import DRAFTER, METHOD, NAMED_KNOBS, NO_SPECULATION, PREFIX_CACHING, TOKENS, Value
from autotune.spaces.knobs import DEFAULTS, check_name, checked
from autotune.spelling import did_you_mean

MOST_VALUES = 1000  # of one knob
MOST_KNOBS = 32  # eight hours give about 100 boots, and the effect of a knob takes a few of them to show
_RANGE_KEYS = ("low", "high", "step")
_RANGE_LIKE = {*_RANGE_KEYS, "min", "max", "from", "to", "start", "stop", "end", "lo", "hi", "log", "choices", "values"}
_PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Choices:
    """The values that a space gives one knob."""

    values: tuple[Value, ...]
    pinned: bool = False  # written as a single value, so the baseline's own is for the baseline alone
    beyond: tuple[Value, ...] = ()  # as in `Knob`; no file gives these two
    once: tuple[Value, ...] = ()


@dataclass(frozen=True)
class SpaceFile:
    """A space as it was written, for one engine."""

    origin: str
    knobs: Mapping[str, Choices]
    under_method: Mapping[str, Mapping[str, Choices]] = field(default_factory=dict)  # by the method's common name
    shipped: str | None = None  # its name, if it comes with autotune


def shipped_spaces() -> dict[str, Path]:
    """Return the shipped spaces' files by name. A wheel holds them inside the package, and a checkout beside it."""
    folder = next(path for path in (_PACKAGE / "search_spaces", _PACKAGE.parent / "search_spaces") if path.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_space(space: str | Path | Mapping[Any, Any] | None, engine: str, origin: str) -> SpaceFile:
    """Read a space for one engine from a shipped name, a file, or the mapping that the file at `origin` holds."""
    if isinstance(space, Mapping):
        return _parse(space, engine, origin)
    shipped = shipped_spaces()
    name = "default" if space is None else str(space)
    path = shipped[name] if name in shipped and not isinstance(space, Path) else Path(name).expanduser()
    if not path.suffix and not path.is_file():
        raise InputError(
            f"There is no space called {name!r}.{did_you_mean(path.name.lower(), shipped)} Name a YAML file, or one of "
            f"{', '.join(shipped)}."
        )
    parsed = _parse(load_as_typed(path), engine, str(path))
    return replace(parsed, origin=f"the space {name!r}", shipped=name) if path is shipped.get(name) else parsed


class _Loader(yaml.SafeLoader):
    """Keeps `12.10`, `010`, `1:30` and dates as they were typed, and refuses a key that is given twice."""

    def as_typed(self, node: yaml.ScalarNode) -> Value:
        return typed(node.value)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        seen: set[str] = set()
        for key in keys if not getattr(node, "merged", False) else ():
            if key.value in seen:
                line = key.start_mark.line + 1
                raise InputError(
                    f"{self.name}, line {line}: {key.value!r} is given twice. Keep one, with all its values."
                )
            seen.add(key.value)
        node.merged = True  # type: ignore[attr-defined]  # from here on it also holds the keys that it overrides
        super().flatten_mapping(node)


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.as_typed)


def load_as_typed(path: Path) -> object:
    text = read_text(path)
    load_yaml(text, str(path))  # for its caps and its error messages
    loader = _Loader(repair_yaml(text))
    loader.name = str(path)
    return loader.get_single_data()


def _parse(document: object, engine: str, origin: str) -> SpaceFile:
    if not isinstance(document, Mapping) or not document:
        raise InputError(f"{origin} holds no knobs. A space has one a line, as in `prefix_caching: [false, true]`.")
    if found := next((key for key in ("recipe", "command", "recipe_version") if key in document), None):
        raise InputError(f"{origin} has the key {found!r}, so it is a recipe or a study file. A space has only knobs.")
    sections = {key: name for key in document if (name := re.sub(r"[-.]", "_", str(key).lower())) in known_engines()}
    space = _section({key: entry for key, entry in document.items() if key not in sections}, origin)
    for key, name in sections.items():
        if not isinstance(document[key], Mapping | None):
            raise InputError(f"{origin}: {key} is a section. Indent that engine's knobs under it.")
        own = _section(document[key] or {}, f"{origin}, under {key}")
        if name == engine:
            methods = own.under_method if METHOD in own.knobs else space.under_method
            space = SpaceFile(origin, {**space.knobs, **own.knobs}, methods)
    if not space.knobs:
        raise InputError(f"{origin} has no knobs for {engine}, which the recipe runs. Add some at the top level.")
    _check_count(len(space.knobs) + sum(map(len, space.under_method.values())), origin)
    return space


def _check_count(count: int, where: str) -> None:
    if count > MOST_KNOBS:
        raise InputError(
            f"{where} has {count:,} knobs, and the limit is {MOST_KNOBS}: a study could not boot often enough to tell "
            "their effects apart. Keep those that are likeliest to matter, and pin others with --set."
        )


def _section(entries: Mapping[Any, Any], where: str) -> SpaceFile:
    _check_count(len(entries), where)
    knobs: dict[str, Choices] = {}
    under_method: dict[str, dict[str, Choices]] = {}
    for name, entry in _flattened(entries, where).items():
        check_name(name, where, others=known_engines())
        if name != METHOD:
            knobs[name] = _choices(name, entry, where)
            continue
        methods = _methods(entry, where)
        knobs[name] = Choices(tuple(method for method, _ in methods), pinned=not isinstance(entry, Mapping | list))
        for method, details in methods:
            if details is not None and details != {}:
                if method_name(method) in under_method:
                    raise InputError(f"{where}: {method} is another name for a method above it. Keep one of them.")
                under_method[method_name(method)] = _details(method, details, f"{where}, under {method}")
    return SpaceFile(where, knobs, under_method)


def _flattened(entries: Mapping[Any, Any], where: str) -> dict[str, object]:
    """Read `env: {A: ...}`, as a recipe writes it, as `env.A: ...`."""
    flat: dict[str, object] = {}
    for key, entry in entries.items():
        nests = f"{key}." in (ENV, DEFAULTS) and isinstance(entry, Mapping)
        for name, inner in [(f"{key}.{k}", v) for k, v in entry.items()] if nests else [(str(key).strip(), entry)]:
            if name in flat:
                raise InputError(f"{where}: {name} is given twice. Put its values in one list.")
            flat[name] = inner
    return flat


def _methods(entry: object, where: str) -> list[tuple[str, object]]:
    items = entry if isinstance(entry, list) else [entry]
    pairs = [pair for item in items for pair in (item.items() if isinstance(item, Mapping) else [(item, None)])]
    if not pairs or entry is None:
        raise InputError(f"{where}: {METHOD} has no methods. List them, as in [none, mtp].")
    if any(key == TOKENS for key, _ in pairs):
        raise InputError(f"{where}: {TOKENS} is not a method. Indent it under one, or move it to the top level.")
    return [(str(_value(METHOD, method, where)), details) for method, details in pairs]


def _details(method: str, details: object, where: str) -> dict[str, Choices]:
    if method_name(method) == NO_SPECULATION:
        raise InputError(f"{where}: no speculation takes no keys. Remove them, or check their indentation.")
    if not isinstance(details, Mapping) or _RANGE_LIKE & details.keys():
        details = {TOKENS: details}
    knobs = {}
    for key, entry in _flattened(details, where).items():
        name = key if key == TOKENS or key.startswith(("-", ENV, DEFAULTS, SPECULATIVE)) else SPECULATIVE + key
        if key in (DTYPE, PREFIX_CACHING, METHOD, "method", "image"):
            raise InputError(f"{where}: {key} cannot depend on the method. Move it to the top level.")
        if key in ("tokens", "k", "drafter", "draft_model"):
            hint = f" Did you mean {'model' if 'draft' in key else TOKENS!r}?"
        else:
            hint = did_you_mean(key, (TOKENS, "model"), cutoff=0.78) if name not in (key, DRAFTER) else ""
        if hint:
            raise InputError(f"{where}: {key!r} is not a key of a method.{hint}")
        check_name(name, where)
        knobs[name] = _choices(name, entry, where)
    return knobs


def _choices(name: str, entry: object, where: str) -> Choices:
    is_range = isinstance(entry, Mapping) and (name in NAMED_KNOBS or _RANGE_LIKE & entry.keys())
    items = _range(name, entry, where) if isinstance(entry, Mapping) and is_range else entry
    if items in ([], {}) or (items is None and not name.startswith(("-", ENV, SPECULATIVE))):
        raise InputError(f"{where}: {name} has no values. List some in square brackets, or remove the line.")
    if not isinstance(items, list | tuple):
        return Choices((_value(name, items, where),), pinned=True)
    if len(items) > MOST_VALUES:
        raise InputError(f"{where}: {name} has {len(items):,} values, and the limit is {MOST_VALUES:,}. List fewer.")
    return Choices(tuple(_value(name, item, where) for item in items))


def _value(name: str, item: object, where: str) -> Value:
    if isinstance(item, list | Mapping) and name.startswith(("-", DEFAULTS, SPECULATIVE)):
        # A list inside a list is several values for one flag; a mapping is JSON.
        words = name.startswith("-") and "." not in name and not any(isinstance(x, list | Mapping) for x in item)
        item = " ".join(map(str, item)) if words and isinstance(item, list) else _as_json(item, name, where)
    if not isinstance(item, bool | int | float | str | None):
        raise InputError(f"{where}: each value of {name} is a word or a number. Quote one that YAML reads otherwise.")
    return checked(name, None if item == "unset" else item, where)


def _as_json(item: object, name: str, where: str) -> str:
    def numbers(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: numbers(inner) for key, inner in part.items()}
        if isinstance(part, list):
            return [numbers(inner) for inner in part]
        return float(part) if isinstance(part, str) and re.fullmatch(r"-?\d*\.\d*0|[\d.]+e-\d+", part) else part

    try:
        return json.dumps(numbers(item), separators=(",", ":"))
    except (TypeError, ValueError):
        raise InputError(f"{where}: a value of {name} cannot be written as JSON. Give it as a quoted string.") from None


def _range(name: str, entry: Mapping[Any, Any], where: str) -> list[Value]:
    def refuse(problem: str) -> InputError:
        return InputError(f"{where}: the range of {name} {problem}. Write it as in {{low: 1, high: 4, step: 1}}.")

    if unknown := [key for key in entry if key not in _RANGE_KEYS]:
        raise refuse(f"has the unknown key {unknown[0]!r}")
    texts = [str(entry.get(key, 1 if key == "step" else None)) for key in _RANGE_KEYS]
    for key, text in zip(_RANGE_KEYS, texts, strict=True):
        if not NUMBER.fullmatch(text) or not (float(text) == 0 or 1e-12 < abs(float(text)) < 1e15):
            raise refuse(f"needs a number for {key}")
    low, high, step = map(Decimal, texts)
    whole_numbers = low % 1 == 0 and step % 1 == 0
    if low > high or step <= 0:
        raise refuse("has low above high" if low > high else "needs a step above 0")
    if "step" not in entry and (low % 1 or high % 1):
        raise refuse("has fractions, so it needs a step")
    if (count := int((high - low) / step) + 1) > MOST_VALUES:
        raise refuse(f"has {count:,} values and the limit is {MOST_VALUES:,}, so it needs a larger step")
    return [int(low + index * step) if whole_numbers else float(low + index * step) for index in range(count)]
