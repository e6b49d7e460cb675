"""The options that several commands share, each declared once. Their values are checked by `study.options`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Name = Annotated[str | None, typer.Argument(help="The study; the latest if left out.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
_STORAGE = typer.Option("--storage", metavar="URL", help="A SQLite file or PostgreSQL URL to keep studies in.")
Storage = Annotated[str | None, _STORAGE]

Command = Callable[..., None]


def _one(metavar: str, help: str) -> tuple[Any, str | None, str]:
    return str | None, metavar, help


def _many(metavar: str, help: str) -> tuple[Any, str | None, str]:
    return list[str] | None, metavar, f"{help} Repeatable."


def _switch(help: str) -> tuple[Any, str | None, str]:
    return bool | None, None, help


_FLAGS = {
    "name": _one("NAME", "The study's name. Default: the file's."),
    "space": _one("NAME|FILE", "default, speculative, kv-cache, batching, wide, or a file of your own."),
    "trials": _one("N", "Boots in all."),
    "budget": _one("8h", "Running time in all. With neither limit: 4h."),
    "set": _many("KNOB=VALUE", "Change the baseline, pin a knob that the space lacks, or fill a placeholder."),
    "launcher": _one("NAME", "docker (the default), process or sparkrun."),
    "host": _many("HOST", "An ssh destination to run trials on. Default: this machine."),
    "storage": _one("URL", str(_STORAGE.help)),
    "tracking_uri": _one("URI", "Where MLflow keeps its mirror."),
    "workload": _many("NAME|FILE", "mixed (the default), chat, code, agent, long-context, arena, or your prompts."),
    "quality": _one("SUITE", "tools, fidelity, none or FILE.jsonl. Default: tools where the model calls them."),
    "max_loss": _one("POINTS", "The quality that you would give up for speed. Default: the suite's own."),
    "objective": _many("NAME", "speed and quality (the default), throughput, ttft, prefill, kv_capacity, memory."),
    "sampler": _one("NAME", "default, tpe, nsga2, random or grid."),
    "racing": _switch("Give the whole suite only to settings that could reach the front (the default)."),
    "seed": _one("N", "Seeds the search."),
    "boot_timeout": _one("20m", "How long a boot may take. Default: while its log shows progress."),
    "stall_timeout": _one("2m", "How long a server may send no token."),
    "memory_floor": _one("GIB", "End a trial when the host has less memory left than this. Default: 2."),
    "quick": _switch("Short probes, for a trial run."),
    "untrusted": _switch("Give the recipe no credentials, privileges or network."),
    "detach": _switch("Go on in the background, past logout."),
}
STUDY = tuple(_FLAGS)
COMPARE = tuple(name for name in STUDY if name not in ("space", "sampler", "racing"))
RESUME = (
    *("trials", "budget", "host", "storage", "tracking_uri"),
    *("boot_timeout", "stall_timeout", "memory_floor", "detach"),
)
PROBE = ("workload", "quality", "stall_timeout", "quick")


def _parameter(name: str) -> inspect.Parameter:
    kind, metavar, help = _FLAGS[name]
    flag = name.replace("_", "-")
    spelling = f"--{flag}" if metavar else f"--{flag}/--no-{flag}"
    option = typer.Option(spelling, metavar=metavar, help=help, show_default=False)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])


def with_flags(names: tuple[str, ...]) -> Callable[[Command], Command]:
    """Add these flags to a command, which receives them, checked, as its keyword argument `options`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            from autotune.study.options import read_options

            given = {name: arguments.pop(name) for name in names}
            command(**arguments, options=read_options({k: v for k, v in given.items() if v not in (None, [])}))

        hints = {name: hint for name, hint in command.__annotations__.items() if name not in ("options", "return")}
        own = [
            parameter.replace(annotation=hints[name])
            for name, parameter in inspect.signature(command).parameters.items()
            if name in hints
        ]
        parameters = [*own, *map(_parameter, names)]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
