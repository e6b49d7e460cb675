"""Parse, call, print. Commands import what they need when they run, so that `--help` is instant."""

from __future__ import annotations

import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, TextIO

import typer

from autotune.cli import apply, doctor, probe, recipe, record, results, runs, version
from autotune.cli.output import tell
from autotune.cli.unattended import discard_output, unattended
from autotune.errors import AutotuneError
from autotune.secrets import Secrets

INTERRUPTED = 130
# What is no fault of autotune's, wherever it strikes.
_DISK_ADVICE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space, and run the command again."),
    **dict.fromkeys((errno.EACCES, errno.EROFS), "Check its permissions, or set AUTOTUNE_HOME to a writable folder."),
}


def _group(help: str) -> typer.Typer:
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


app = _group("Tune the serving recipe of a language model on a DGX Spark. Begin with `autotune study plan RECIPE`.")
app.callback()(version.version)
_study, _recipe = _group("Plan, run, review and export studies."), _group("Work with a recipe outside any study.")
for _command in (runs.plan, runs.start, runs.resume):
    _study.command()(_command)
_study.command("try")(runs.try_)
for _command in (results.status, runs.logs, runs.stop, results.show, results.report, results.export):
    _study.command()(_command)
_study.command()(apply.apply)
_study.command("list")(results.list_studies)
_study.command()(runs.delete)
_recipe.command()(recipe.render)
for _command in (runs.demo, doctor.doctor, runs.compare, probe.probe, record.record, results.ui):
    app.command()(_command)
app.add_typer(_study, name="study")
app.add_typer(_recipe, name="recipe")


def main() -> None:
    # Imports and a study's records make many objects and little garbage, so the usual collections only cost time.
    gc.set_threshold(100_000)
    # A polite kill or a closed terminal ends a command as Ctrl-C does; a running study then ignores the latter.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    sys.stdout, sys.stderr = _usable(sys.stdout), _usable(sys.stderr)
    try:
        run(sys.argv[1:])
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # `run` has told of it
            discard_output(sys.stdout)
        gc.freeze()


def _usable(stream: TextIO | None) -> TextIO:
    """A scheduler may start a command with no output, and a locale may lack a character of a model's reply."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace", line_buffering=True)
    return stream or Path(os.devnull).open("w")


def run(words: Sequence[str]) -> None:
    """Run one command line. It ends with SystemExit."""
    try:
        app(words, prog_name="autotune")
    except AutotuneError as error:
        _fail(error)
    except OSError as error:
        if error.errno not in _DISK_ADVICE:
            raise
        _fail(AutotuneError(f"{error.filename or 'Cannot write'}: {error.strerror}. {_DISK_ADVICE[error.errno]}"))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _fail(error: AutotuneError) -> NoReturn:
    with unattended():  # the exit code tells of the error even if nobody reads any more
        tell(f"Error: {Secrets().scrub(str(error))}")
    sys.exit(error.exit_code)
