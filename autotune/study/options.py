"""A study's options, as the command line and a study file give them: one set of keys, checked in one place."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter, ValidationError

from autotune.errors import InputError
from autotune.records import (
    Conversation,
    Goal,
    LauncherName,
    LaunchOptions,
    Objective,
    ProbeOptions,
    Sampler,
    Workload,
)
from autotune.secrets import hide_password
from autotune.space import spell
from autotune.spelling import did_you_mean, duration_s

DEFAULT_BUDGET_S = 4 * 3600.0
COMMAND_LINE = "the command line"

_ALIASES = {"host": "hosts", "workload": "workloads", "objective": "objectives"}
_OBJECTIVE_ALIASES = {"total_throughput": "throughput", "total_tps": "throughput", "decode": "speed"}


@dataclass(frozen=True)
class Options:
    """Fields are named as a study file's keys. None means not given."""

    name: str | None = None
    space: str | Path | Mapping[Any, Any] | None = None
    trials: int | None = None
    budget: float | None = None
    set: Mapping[str, str] = field(default_factory=dict)
    launcher: LauncherName | None = None
    hosts: tuple[str, ...] | None = None
    storage: str | None = None
    tracking_uri: str | None = None
    workloads: tuple[Workload, ...] | None = None
    quality: tuple[str, tuple[Conversation, ...]] | None = None
    max_loss: float | None = None
    objectives: tuple[Objective, ...] | None = None
    sampler: Sampler | None = None
    racing: bool | None = None
    seed: int | None = None
    boot_timeout: float | None = None
    stall_timeout: float | None = None
    memory_floor: float | None = None
    quick: bool | None = None
    untrusted: bool | None = None
    detach: bool | None = None

    def under(self, other: Options) -> Options:
        """These options, overridden by those that `other` gives."""
        return replace(self, **{**_given(**vars(other)), "set": {**self.set, **other.set}})

    def probe_options(self, base: ProbeOptions = ProbeOptions()) -> ProbeOptions:  # noqa: B008 - frozen
        quality, items = self.quality or (None, None)
        given = _given(workloads=self.workloads, quick=self.quick, stall_timeout_s=self.stall_timeout)
        return replace(base, **given, **_given(quality=quality, own_items=items))

    def launch_options(self, base: LaunchOptions = LaunchOptions()) -> LaunchOptions:  # noqa: B008 - frozen
        given = _given(launcher=self.launcher, hosts=self.hosts, untrusted=self.untrusted)
        return replace(base, **given, **_given(boot_timeout_s=self.boot_timeout, memory_floor_gib=self.memory_floor))

    def goal(self) -> Goal:
        objectives = self.objectives or Goal.objectives
        if self.quality and self.quality[0] == "none":
            objectives = tuple(objective for objective in objectives if objective != "quality") or ("speed",)
        budget_s = DEFAULT_BUDGET_S if self.budget is None and self.trials is None else self.budget
        given = _given(sampler=self.sampler, racing=self.racing, seed=self.seed)
        return Goal(budget_s, self.trials, objectives, self.max_loss, **given)


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def key_of_option(spelling: object) -> str:
    key = str(spelling).strip().lstrip("-").replace("-", "_").lower()
    return _ALIASES.get(key, key)


def read_options(given: Mapping[str, object], *, origin: str = COMMAND_LINE, folder: Path = Path()) -> Options:
    """Check `given`, and read the files that it names; their paths are relative to `folder`."""
    readers = _readers(folder.absolute(), origin)
    values: dict[str, Any] = {}
    for spelling, value in given.items():
        key = key_of_option(spelling)
        if key not in readers:
            keys = ["recipe", *(option.name for option in fields(Options))]
            raise InputError(
                f"{origin}: unknown key {spelling!r}.{did_you_mean(key, keys)} The keys are {', '.join(keys)}."
            )
        try:
            if key in values:
                raise ValueError(f"this is `{key}` a second time. Keep one.")
            if value is not None:
                values[key] = readers[key](value)
        except ValueError as error:
            where = f"--{spelling.replace('_', '-')}" if origin == COMMAND_LINE else f"{origin}: {spelling}"
            raise InputError(hide_password(f"{where}: {error}")) from None
    return Options(**values)


def _readers(folder: Path, origin: str) -> dict[str, Callable[[Any], object]]:
    switch = _typed(bool, "true or false")
    return {
        "name": _name,
        "space": lambda value: _space(value, folder),
        "trials": _typed(Annotated[int, Field(ge=1)], "a whole number, 1 or more"),
        "budget": duration_s,
        "set": _assignments,
        "launcher": lambda value: _choice(value, get_args(LauncherName)),
        "hosts": lambda value: tuple(dict.fromkeys(map(_host, _several(value)))),
        "storage": lambda value: _address(value, folder),
        "tracking_uri": lambda value: _address(value, folder),
        "workloads": lambda value: _workloads(value, folder, origin),
        "quality": lambda value: _quality(value, folder),
        "max_loss": _typed(Annotated[float, Field(ge=0, le=100)], "a number of points from 0 to 100"),
        "objectives": lambda value: tuple(dict.fromkeys(map(_objective, _several(value)))),
        "sampler": lambda value: _choice(value, get_args(Sampler)),
        "racing": switch,
        "seed": _typed(Annotated[int, Field(ge=0, lt=2**63)], "a whole number, 0 or more"),
        "boot_timeout": duration_s,
        "stall_timeout": duration_s,
        "memory_floor": _typed(Annotated[float, Field(ge=0, allow_inf_nan=False)], "a number of GiB, such as 2"),
        "quick": switch,
        "untrusted": switch,
        "detach": switch,
    }


def _typed(kind: Any, wanted: str) -> Callable[[object], object]:
    def read(value: object) -> object:
        try:
            return TypeAdapter(kind).validate_python(str(value))  # as text, so that `true` is no number
        except ValidationError:
            raise ValueError(f"found {value!r}. Give {wanted}.") from None

    return read


def _text(value: object) -> str:
    if isinstance(value, list | Mapping) or not str(value).strip():
        raise ValueError(f"found {value!r}. Give one value, as text.")
    return str(value).strip()


def _choice(value: object, choices: tuple[str, ...]) -> str:
    word = _text(value).lower().replace("-", "_")
    if word not in choices:
        raise ValueError(f"found {value!r}.{did_you_mean(word, choices)} Give one of {', '.join(choices)}.")
    return word


def _objective(value: object) -> str:
    return _choice(_OBJECTIVE_ALIASES.get(_text(value).replace("-", "_"), value), get_args(Objective))


def _several(value: object) -> list[Any]:
    """A list, one value, or words with commas between them."""
    entries: list[Any] = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, str) and re.fullmatch(r"[\w@ -]+(,[\w@ -]*)+", entry):
            entries += [word.strip() for word in entry.split(",") if word.strip()]
        else:
            entries.append(entry)
    if not entries:
        raise ValueError("the list is empty. Give at least one value, or leave the key out.")
    return entries


def _name(value: object) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,79}", name := _text(value)):
        raise ValueError(f"found {value!r}. Use up to 80 letters, digits, dots, dashes and underscores.")
    return name


def _host(value: object) -> str:
    if not re.fullmatch(r"[\w\[][\w.@:%/\[\]-]*", host := _text(value)):
        raise ValueError(f"found {value!r}. Give a destination as ssh takes it, such as spark or me@spark.local.")
    return host


def _assignments(value: object) -> dict[str, str]:
    if isinstance(value, Mapping):
        if nested := [name for name, entry in value.items() if isinstance(entry, list | Mapping)]:
            raise ValueError(f"{nested[0]} has several values. Give it one, or move it to the space.")
        return {str(name): spell(entry) for name, entry in value.items()}
    pairs = [_text(entry).partition("=") for entry in (value if isinstance(value, list | tuple) else [value])]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("each entry needs a name and a value. Write KNOB=VALUE, such as kv_cache_dtype=fp8.")
    return {name.strip(): text for name, _, text in pairs}


def _space(value: object, folder: Path) -> object:
    if isinstance(value, Mapping):
        return value
    path = folder / Path(text := _text(value)).expanduser()
    return path if path.is_file() or not re.fullmatch(r"[\w-]+", text) else text


def _address(value: object, folder: Path) -> str:
    """A SQLite file is named absolutely, so that the study resumes from any directory."""
    text = _text(value)
    if "://" in text and not text.startswith("sqlite:///"):
        return text
    return f"sqlite:///{folder / Path(text.removeprefix('sqlite:///')).expanduser()}"


def _workloads(value: object, folder: Path, origin: str) -> tuple[Workload, ...]:
    from autotune.probes import read_workload

    specs = [spec if isinstance(spec, Mapping) else _text(spec) for spec in _several(value)]
    workloads = tuple(read_workload(spec, relative_to=folder, origin=origin) for spec in specs)
    names = [workload.name for workload in workloads]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]!r} is given twice. Give each workload once, with a list of concurrencies.")
    return workloads


def _quality(value: object, folder: Path) -> tuple[str, tuple[Conversation, ...]]:
    from autotune.probes import read_quality

    return read_quality(_text(value), relative_to=folder)
