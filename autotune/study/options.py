"""The table of a study's options. The flags, a study file's keys and the checks of both all come from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from autotune.errors import InputError
from autotune.objectives import OBJECTIVES
from autotune.records import (
    Conversation,
    Goal,
    LauncherName,
    LaunchOptions,
    Objective,
    ProbeOptions,
    Sampler,
    Target,
    Workload,
)
from autotune.secrets import hide_password
from autotune.spelling import did_you_mean
from autotune.study import option_values as read

DEFAULT_BUDGET_S = 4 * 3600.0  # an evening, when no limit is given
MOST_TRIALS = 1_000_000  # years of boots; more is a slip of the hand
COMMAND_LINE = "the command line"

Record = TypeVar("Record", Goal, ProbeOptions, LaunchOptions)


@dataclass(frozen=True)
class Option:
    """One row of the table: how an option is written, who takes it, and where its value goes."""

    read: read.Reader
    metavar: str | None  # None for a switch
    help: str
    also: tuple[str, ...] = ("compare",)  # the commands that take it, besides `plan`, `start` and `demo`
    into: tuple[type, str] | None = None  # the field of a stored record that takes the value as it is
    repeatable: bool = False
    key: str = ""  # in a study file; by default the field's name
    flag: str = ""  # on the command line, with underscores; by default the key


def _option(reader: read.Reader, metavar: str | None, help: str, **more: Any) -> Any:
    return field(default=None, metadata={"option": Option(reader, metavar, help, **more)})


_RESUME = ("compare", "resume")
_RUN = ("compare", "resume", "try")
_PROBE = ("compare", "probe")
_SET = Option(
    read.assignments,
    "KNOB=VALUE",
    "Change your recipe, pin a knob that the space lacks, or fill a placeholder.",
    also=("compare", "render", "try"),
    repeatable=True,
)


@dataclass(frozen=True)
class Options:
    """What the user asked for, checked. None means not given. A new option is one more field here."""

    name: str | None = _option(read.study_name, "NAME", "The study's name. Default: the file's.")
    service: str | None = _option(
        read.anywhere(read.text), "NAME", "Which server, in a file that holds several.", also=("compare", "render")
    )
    space: str | Path | Mapping[Any, Any] | None = _option(
        read.space, "NAME|FILE", "default, speculative, kv-cache, batching, wide, or a file of your own.", also=()
    )
    drafters: tuple[str, ...] | None = _option(
        read.each(read.anywhere(read.text)),
        "NAME",
        "Also try this drafter (a hub id or path; METHOD=NAME if its name does not tell).",
        also=(),
        repeatable=True,
        flag="drafter",
    )
    checkpoints: tuple[str, ...] | None = _option(
        read.each(read.anywhere(read.text)),
        "NAME",
        "Also try this checkpoint of the same model.",
        also=(),
        repeatable=True,
        flag="checkpoint",
    )
    set: Mapping[str, str] = field(default_factory=dict, metadata={"option": _SET})
    from_study: str | None = _option(
        read.study_name, "STUDY", "Begin with what that study learned.", also=(), key="from"
    )

    trials: int | None = _option(
        read.typed(int, f"a whole number from 1 to {MOST_TRIALS}", ge=1, le=MOST_TRIALS),
        "N",
        "Boots in all.",
        also=_RESUME,
        into=(Goal, "trials"),
    )
    budget: float | None = _option(
        read.duration, "8h", "Running time in all. With no limit given: 4h.", also=_RESUME, into=(Goal, "budget_s")
    )
    until: float | None = _option(
        read.moment,
        "07:00",
        "Be done, and the host free, by this local time or ISO date and time.",
        also=_RUN,
        into=(Goal, "until"),
    )

    workloads: tuple[Workload, ...] | None = _option(
        read.workloads,
        "NAME|FILE",
        "mixed (the default), chat, code, new-code, agent, long-context, arena, spark-arena, or a file: "
        "a recording, or your prompts.",
        also=_PROBE,
        into=(ProbeOptions, "workloads"),
        repeatable=True,
        flag="workload",
    )
    concurrency: tuple[int, ...] | None = _option(
        read.each(read.streams),
        "1,4,16",
        "Streams at once, for every workload that names none. The first decides.",
        also=_PROBE,
        repeatable=True,
    )
    temperature: float | None = _option(
        read.typed(float, "a number from 0 to 2, such as 0.6", ge=0, le=2),  # the range of OpenAI's API
        "0.6",
        "For the speed probe. Default: a recorded request's own, or else the server's.",
        also=_PROBE,
        into=(ProbeOptions, "temperature"),
    )
    quality: tuple[str, tuple[Conversation, ...]] | None = _option(
        read.quality,
        "SUITE",
        "tools, fidelity, none or FILE.jsonl. Default: tools where the model calls them.",
        also=_PROBE,
    )
    max_loss: float | None = _option(
        read.typed(float, "a number of points from 0 to 100", ge=0, le=100),
        "POINTS",
        "The quality that you would give up for speed. Default: the suite's own.",
        into=(Goal, "max_loss"),
    )
    objectives: tuple[Objective, ...] | None = _option(
        read.each(read.objective),
        "NAME",
        f"{', '.join(OBJECTIVES)}. The first other than quality decides. Default: latency and quality.",
        repeatable=True,
        flag="objective",
    )
    targets: tuple[Target, ...] | None = _option(
        read.targets,
        "'ttft_p90<2s'",
        "A limit to hold: ttft or latency at p50, p90 or p99, or 'decode>20'. The most streams within it then decide.",
        into=(Goal, "targets"),
        repeatable=True,
        flag="target",
    )

    sampler: Sampler | None = _option(
        read.one_of(Sampler), "NAME", "default, tpe, nsga2, random or grid.", also=(), into=(Goal, "sampler")
    )
    racing: bool | None = _option(
        read.switch,
        None,
        "Give the whole suite only to settings that could reach the front (the default).",
        also=(),
        into=(Goal, "racing"),
    )
    seed: int | None = _option(
        read.typed(int, "a whole number, 0 or more", ge=0, lt=2**63), "N", "Seeds the search.", into=(Goal, "seed")
    )
    quick: bool | None = _option(
        read.switch, None, "Short probes, for a trial run.", also=_PROBE, into=(ProbeOptions, "quick")
    )

    launcher: LauncherName | None = _option(
        read.one_of(LauncherName),
        "NAME",
        "docker (the default), process or sparkrun (the default for several nodes).",
        into=(LaunchOptions, "launcher"),
    )
    hosts: tuple[str, ...] | None = _option(
        read.each(read.host),
        "HOST",
        "An ssh destination to run trials on. Default: this machine, or sparkrun's cluster.",
        also=(*_RUN, "doctor", "render"),
        into=(LaunchOptions, "hosts"),
        repeatable=True,
        flag="host",
    )
    pause: tuple[str, ...] | None = _option(
        read.each(read.container),
        "CONTAINER",
        "Stop it before the first boot, and start it again however the study ends.",
        also=_RUN,
        into=(LaunchOptions, "pause"),
        repeatable=True,
    )
    on_end: str | None = _option(
        read.anywhere(read.text),
        "COMMAND",
        "Run this when the study ends, with AUTOTUNE_STUDY and AUTOTUNE_VERDICT set.",
        also=_RUN,
        into=(LaunchOptions, "on_end"),
    )
    boot_timeout: float | None = _option(
        read.duration,
        "20m",
        "How long a boot may take. Default: while its log shows progress.",
        also=_RESUME,
        into=(LaunchOptions, "boot_timeout_s"),
    )
    stall_timeout: float | None = _option(
        read.duration,
        "2m",
        "How long a server may send no token.",
        also=(*_RESUME, "probe"),
        into=(ProbeOptions, "stall_timeout_s"),
    )
    memory_floor: float | None = _option(
        read.typed(float, "a number of GiB, such as 2", ge=0, allow_inf_nan=False),
        "GIB",
        "End a trial when the host has less memory left than this. Default: 2.",
        also=_RESUME,
        into=(LaunchOptions, "memory_floor_gib"),
    )
    untrusted: bool | None = _option(
        read.switch, None, "Give the recipe no credentials, privileges or network.", into=(LaunchOptions, "untrusted")
    )

    storage: str | None = _option(read.address, "URL", "A SQLite file or PostgreSQL URL to keep studies in.", also=_RUN)
    tracking_uri: str | None = _option(read.address, "URI", "Where MLflow keeps its mirror.", also=_RUN)
    detach: bool | None = _option(read.switch, None, "Go on in the background, past logout.", also=_RUN)

    def under(self, other: Options) -> Options:
        """Return these options, overridden by those that `other` gives."""
        given = {name: value for name, value in vars(other).items() if value is not None}
        return replace(self, **{**given, "set": {**self.set, **other.set}})

    def given(self) -> list[Option]:
        return [option for name, option in OPTIONS.items() if getattr(self, name) not in (None, {})]

    def fill(self, record: Record) -> Record:
        """Return `record` with the value of every given option that goes into it as it is."""
        given: dict[str, Any] = {}
        for name, option in OPTIONS.items():
            if option.into and isinstance(record, option.into[0]) and getattr(self, name) is not None:
                given[option.into[1]] = getattr(self, name)
        return replace(record, **given)

    def probe_options(self, base: ProbeOptions = ProbeOptions()) -> ProbeOptions:  # noqa: B008 - frozen
        probes = self.fill(base)
        if self.quality:
            probes = replace(probes, quality=self.quality[0], own_items=self.quality[1])
        if self.concurrency:
            workloads = [replace(w, concurrency=w.concurrency or self.concurrency) for w in probes.workloads]
            probes = replace(probes, workloads=tuple(workloads))
        return probes

    def launch_options(self, base: LaunchOptions = LaunchOptions()) -> LaunchOptions:  # noqa: B008 - frozen
        return self.fill(base)

    def goal(self) -> Goal:
        objectives = self._objectives()
        lead = next(objective for objective in objectives if objective != "quality")
        goal = self.fill(Goal(objectives=objectives, lead=lead))
        has_a_limit = goal.budget_s or goal.trials or goal.until
        return goal if has_a_limit else replace(goal, budget_s=DEFAULT_BUDGET_S)

    def _objectives(self) -> tuple[Objective, ...]:
        usual: Objective = "capacity" if self.targets else "latency"
        objectives = self.objectives or (usual, "quality")
        if "capacity" in objectives and not self.targets:
            raise InputError(
                "objectives: capacity is the most streams that meet a target, and none is given. "
                "Add one, such as --target 'ttft_p90<2s' (the key `targets` in a study file)."
            )
        if objectives == ("quality",):
            objectives = (usual, "quality")  # quality is a limit, so something else has to decide within it
        if self.quality and self.quality[0] == "none":
            return tuple(objective for objective in objectives if objective != "quality")
        return objectives


def _row(name: str, option: Option) -> Option:
    key = option.key or name
    return replace(option, key=key, flag=option.flag or key)


# By the name of the field in `Options`.
OPTIONS: Mapping[str, Option] = {f.name: _row(f.name, f.metadata["option"]) for f in fields(Options)}
_FIELD_BY_KEY = {option.key: name for name, option in OPTIONS.items()}
_KEY_BY_FLAG = {option.flag: option.key for option in OPTIONS.values()}


def key_of_option(spelling: object) -> str:
    """Return the study-file key that `spelling` means: a flag may stand for it, with or without its dashes."""
    word = str(spelling).strip().lstrip("-").replace("-", "_").lower()
    return _KEY_BY_FLAG.get(word, word)


def read_options(given: Mapping[str, object], *, origin: str = COMMAND_LINE, folder: Path = Path()) -> Options:
    """Check `given`, and read the files that it names; their paths are relative to `folder`."""
    place = read.Place(origin, folder.absolute())
    values: dict[str, Any] = {}
    for spelling, value in given.items():
        key = key_of_option(spelling)
        if key not in _FIELD_BY_KEY:
            keys = ["recipe", *_FIELD_BY_KEY]
            raise InputError(
                f"{origin}: unknown key {spelling!r}.{did_you_mean(key, keys)} The keys are {', '.join(keys)}."
            )
        name = _FIELD_BY_KEY[key]
        try:
            if name in values:
                raise ValueError(f"this is `{key}` a second time. Keep one.")
            if value is not None:
                values[name] = OPTIONS[name].read(value, place)
        except ValueError as error:
            where = f"--{spelling.replace('_', '-')}" if origin == COMMAND_LINE else f"{origin}: {spelling}"
            raise InputError(hide_password(f"{where}: {error}")) from None
    return Options(**values)
