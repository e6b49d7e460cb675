"""Read the value of one option, as a person typed it. A ValueError says what to write; its caller says where."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, get_args

from autotune.objectives import OBJECTIVES
from autotune.records import Conversation, Target, Workload
from autotune.space import spell
from autotune.spelling import did_you_mean, duration_s

# Each stream is a connection, and engines schedule no more sequences than this at once by default.
MOST_STREAMS = 1024

_OBJECTIVE_ALIASES = {"total_throughput": "throughput", "total_tps": "throughput", "decode": "speed"}
_TIME_TARGET = re.compile(r"(ttft|latency)[_ -]?p(50|90|99) *(?:<=?|≤) *(.*[a-z])")
_DECODE_TARGET = re.compile(r"decode *(?:>=?|≥) *(\d{1,6}(?:\.\d+)?) *(?:tok(?:ens)?/s|t/s|tps)?")
_TIMES_OF_DAY = ("%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p")


@dataclass(frozen=True)
class Place:
    """Where a value was written: on the command line, or in a study file."""

    origin: str
    folder: Path  # what its paths are relative to


Reader = Callable[[Any, Place], object]


def anywhere(read: Callable[[Any], object]) -> Reader:
    """Make the reader of a value that means the same wherever it is written."""
    return lambda value, _: read(value)


def typed(kind: type, wanted: str, **limits: Any) -> Reader:
    def read(value: object, _: Place) -> object:
        from pydantic import Field, TypeAdapter, ValidationError

        limited: Any = Annotated[kind, Field(**limits)]
        try:
            # As text, so that `true` is no number.
            return TypeAdapter(limited).validate_python(str(value))
        except ValidationError:
            raise ValueError(f"found {value!r}. Give {wanted}.") from None

    return read


def each(read: Reader) -> Reader:
    """Make the reader of several values, each kept once and in order."""
    return lambda value, place: tuple(dict.fromkeys(read(entry, place) for entry in _several(value)))


def one_of(choices: object) -> Reader:
    """Make the reader of one of the values of the Literal `choices`."""
    return lambda value, _: _choice(value, get_args(choices))


switch = typed(bool, "true or false")
duration = anywhere(duration_s)
streams = typed(int, f"numbers of streams from 1 to {MOST_STREAMS}, such as 1,4,16", ge=1, le=MOST_STREAMS)


def text(value: object) -> str:
    if isinstance(value, list | Mapping) or not str(value).strip():
        raise ValueError(f"found {value!r}. Give one value, as text.")
    return str(value).strip()


def _choice(value: object, choices: tuple[str, ...]) -> str:
    word = text(value).lower().replace("-", "_")
    if word not in choices:
        raise ValueError(f"found {value!r}.{did_you_mean(word, choices)} Give one of {', '.join(choices)}.")
    return word


def objective(value: object, _: Place) -> str:
    return _choice(_OBJECTIVE_ALIASES.get(text(value).replace("-", "_"), value), tuple(OBJECTIVES))


def _several(value: object) -> list[Any]:
    """Read a list, one value, or words with commas between them."""
    entries: list[Any] = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, str) and re.fullmatch(r"[\w@ -]+(,[\w@ -]*)+", entry):
            entries += [word.strip() for word in entry.split(",") if word.strip()]
        else:
            entries.append(entry)
    if not entries:
        raise ValueError("the list is empty. Give at least one value, or leave the key out.")
    return entries


def study_name(value: object, _: Place) -> str:
    name = text(value)
    if not re.fullmatch(r"\w[\w.+-]{0,79}", name):
        raise ValueError(f"found {value!r}. Use up to 80 letters, digits, dots, dashes and underscores.")
    return name


def host(value: object, _: Place) -> str:
    destination = text(value)
    if not re.fullmatch(r"[\w\[][\w.@:%/\[\]-]*", destination):
        raise ValueError(f"found {value!r}. Give a destination as ssh takes it, such as spark or me@spark.local.")
    return destination


def container(value: object, _: Place) -> str:
    name = text(value).removeprefix("container:")
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.-]*", name):
        raise ValueError(f"found {value!r}. Give one container's name or id, as `docker ps` shows it.")
    return name


def targets(value: object, _: Place) -> tuple[Target, ...]:
    found = [_target(part) for entry in _several(value) for part in re.split(r", *(?=[A-Za-z])", text(entry))]
    return tuple(dict.fromkeys(found))


def _target(written: str) -> Target:
    spelling = written.strip().lower()
    decode = _DECODE_TARGET.fullmatch(spelling)
    if decode and float(decode[1]) > 0:
        return Target("decode", float(decode[1]))
    timed = _TIME_TARGET.fullmatch(spelling)
    if timed:
        return Target("ttft" if timed[1] == "ttft" else "latency", 1000 * duration_s(timed[3]), int(timed[2]))
    raise ValueError(
        f"found {written!r}. Give ttft or latency at p50, p90 or p99 with a unit, such as 'ttft_p90<2s', "
        "or tokens/s as in 'decode>20'. A shell needs the quotes."
    )


def moment(value: object, _: Place) -> float:
    """Seconds of the epoch, from the next such local time of day, or from an ISO date and time."""
    written, now = text(value), time.time()
    for layout in _TIMES_OF_DAY:
        try:
            time_of_day = datetime.strptime(written.replace(" ", ""), layout).time()
        except ValueError:
            continue
        # A day is added on the calendar and not as 24 hours, since the clocks may change overnight.
        today = datetime.combine(datetime.fromtimestamp(now).date(), time_of_day)
        return today.timestamp() if today.timestamp() > now else (today + timedelta(days=1)).timestamp()
    try:
        if ":" not in written:
            raise ValueError("a date alone does not say when")
        seconds = datetime.fromisoformat(written).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"found {value!r}. Give a time of day such as 07:00, or a date and time such as 2031-03-01T07:00. "
            "A length of time is a budget."
        ) from None
    if seconds <= now:
        raise ValueError(f"{written} has passed. Give a later time, or a time of day such as 07:00.")
    return seconds


def assignments(value: object, _: Place) -> dict[str, str]:
    if isinstance(value, Mapping):
        if nested := [name for name, entry in value.items() if isinstance(entry, list | Mapping)]:
            raise ValueError(f"{nested[0]} has several values. Give it one, or move it to the space.")
        return {str(name): spell(entry) for name, entry in value.items()}
    pairs = [text(entry).partition("=") for entry in (value if isinstance(value, list | tuple) else [value])]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("each entry needs a name and a value. Write KNOB=VALUE, such as kv_cache_dtype=fp8.")
    return {name.strip(): written for name, _, written in pairs}


def space(value: object, place: Place) -> object:
    """Read a space written in place, a file, or the name of a shipped one."""
    if isinstance(value, Mapping):
        return value
    written = text(value)
    path = place.folder / Path(written).expanduser()
    return path if path.is_file() or not re.fullmatch(r"[\w-]+", written) else written


def address(value: object, place: Place) -> str:
    """Read a database's address. A SQLite file is named absolutely, so that the study resumes from any directory."""
    written = text(value)
    if "://" in written and not written.startswith("sqlite:///"):
        return written
    return f"sqlite:///{place.folder / Path(written.removeprefix('sqlite:///')).expanduser()}"


def workloads(value: object, place: Place) -> tuple[Workload, ...]:
    from autotune.study.probe_inputs import read_workload

    specs = [spec if isinstance(spec, Mapping) else text(spec) for spec in _several(value)]
    found = tuple(read_workload(spec, relative_to=place.folder, origin=place.origin) for spec in specs)
    names = [workload.name for workload in found]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]!r} is given twice. Give each workload once, with a list of concurrencies.")
    return found


def quality(value: object, place: Place) -> tuple[str, tuple[Conversation, ...]]:
    from autotune.study.probe_inputs import read_quality

    return read_quality(text(value), relative_to=place.folder)
