"""The arguments that several commands share, and the flags that the table in `study.options` gives them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from autotune.study.options import OPTIONS, Option, read_options

Name = Annotated[str | None, typer.Argument(help="The study; the latest if left out.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Storage = Annotated[str | None, typer.Option("--storage", metavar="URL", help=OPTIONS["storage"].help)]

Command = Callable[..., None]


# They take every option; any other command takes those whose row names it.
_STUDY_COMMANDS = ("plan", "start", "demo")


def _parameter(name: str, option: Option) -> inspect.Parameter:
    flag = option.flag.replace("_", "-")
    spelling = f"--{flag}" if option.metavar else f"--{flag}/--no-{flag}"
    help = f"{option.help} Repeatable." if option.repeatable else option.help
    kind: Any = list[str] if option.repeatable else str if option.metavar else bool
    annotation = Annotated[kind | None, typer.Option(spelling, metavar=option.metavar, help=help, show_default=False)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_options(command: Command) -> Command:
    """Give a command the flags of its options. It receives them, checked, as its keyword argument `options`."""
    called = command.__name__.rstrip("_")
    taken = {name: option for name, option in OPTIONS.items() if called in (*_STUDY_COMMANDS, *option.also)}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        values = {option.flag: arguments.pop(name) for name, option in taken.items()}
        given = {flag: value for flag, value in values.items() if value not in (None, [])}
        command(**arguments, options=read_options(given))

    hints = {name: hint for name, hint in command.__annotations__.items() if name not in ("options", "return")}
    own = [
        parameter.replace(annotation=hints[name])
        for name, parameter in inspect.signature(command).parameters.items()
        if name in hints
    ]
    parameters = [*own, *(_parameter(name, option) for name, option in taken.items())]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
