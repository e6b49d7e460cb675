"""Workloads and suites as users name them: by a shipped name, a file, or a study file's mapping."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.quality import suites
from autotune.records import Conversation, Workload
from autotune.speed.workloads import MIXED, SHIPPED
from autotune.spelling import did_you_mean, duration_s
from autotune.traffic.prompt_files import read_prompts, read_suite

_KEYS = ("name", "prompts", "concurrency", "depth", "prompt_tokens", "max_tokens", "time_cap", "time_cap_s")
_MOST_STREAMS, _MOST_TOKENS = 32, 2_000_000


def read_workload(spec: str | Mapping[str, Any], *, relative_to: Path, origin: str) -> Workload:
    if isinstance(spec, str):
        spec = {"prompts" if _is_file(spec, SHIPPED, relative_to) else "name": spec.strip()}
    if not isinstance(spec, Mapping):
        raise InputError(f"{origin}: a workload is a name, a file or a mapping, not {spec!r}. Try {MIXED!r}.")
    if unknown := [key for key in spec if key not in _KEYS]:
        raise InputError(f"{origin}: a workload has no key {unknown[0]!r}. {_choices(str(unknown[0]), _KEYS)}")
    name = str(spec.get("name") or "")
    if (file := spec.get("prompts")) is not None:
        if not isinstance(file, str):
            raise InputError(f"{origin}: a workload's `prompts` is the path of a file. Put them in a JSONL file.")
        path = _path(file, relative_to)
        workload = read_prompts(path, name or path.stem, most_streams=_MOST_STREAMS)
        return _sized(replace(workload, file=path.name), spec, origin)
    if _spelt(name) not in SHIPPED:
        raise InputError(
            f"{origin}: {name!r} is neither a shipped workload nor a file of prompts. {_choices(name, SHIPPED)}"
        )
    return _sized(Workload(_spelt(name)), spec, origin)


def read_quality(spec: str, *, relative_to: Path) -> tuple[str, tuple[Conversation, ...]]:
    known = ("auto", *suites.names(), "none")
    if _is_file(spec, known, relative_to):
        path = _path(spec, relative_to)
        return path.name, read_suite(path)
    if _spelt(spec) not in known:
        raise InputError(f"Quality {spec!r} is neither a shipped suite nor a JSONL file. {_choices(spec, known)}")
    return _spelt(spec), ()


def _sized(workload: Workload, spec: Mapping[str, Any], origin: str) -> Workload:
    name = workload.name

    def numbers(key: str, low: int, high: int, *, several: bool = True) -> tuple[int, ...]:
        given = spec.get(key)
        words = [] if given is None else given if isinstance(given, list | tuple) else str(given).split(",")
        found = [int(word) if re.fullmatch(r"\s*\d{1,9}\s*", str(word)) else -1 for word in words]
        if not all(low <= number <= high for number in found) or (len(found) > 1 and not several):
            kind = "whole numbers" if several else "one whole number"
            raise InputError(f"{origin}: workload {name!r} has {key} {given!r}. Use {kind} from {low} to {high:,}.")
        return tuple(dict.fromkeys(found))

    return replace(
        workload,
        concurrency=numbers("concurrency", 1, _MOST_STREAMS),
        depth=numbers("depth", 0, _MOST_TOKENS),
        prompt_tokens=next(iter(numbers("prompt_tokens", 1, _MOST_TOKENS, several=False)), None),
        max_tokens=next(iter(numbers("max_tokens", 2, _MOST_TOKENS, several=False)), None),
        time_cap_s=_seconds(spec.get("time_cap", spec.get("time_cap_s")), f"{origin}: workload {name!r}"),
    )


def _seconds(given: object, where: str) -> float | None:
    if given is None:
        return None
    try:
        return duration_s(given)
    except ValueError as error:
        raise InputError(f"{where}, time_cap: {error}") from None


def _spelt(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _is_file(spec: str, names: tuple[str, ...], relative_to: Path) -> bool:
    return _spelt(spec) not in names and (bool(re.search(r"[./]", spec)) or _path(spec, relative_to).is_file())


def _path(spec: str, relative_to: Path) -> Path:
    return relative_to / (Path.home() / spec[2:] if spec.startswith("~/") else spec.strip())


def _choices(given: str, known: tuple[str, ...]) -> str:
    return f"{did_you_mean(given, known)} Use one of: {', '.join(known)}.".strip()
