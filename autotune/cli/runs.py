"""Commands that plan, start and end studies."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.flags import Json, Name, Storage, with_options
from autotune.cli.output import console, print_json, print_study, say, tell
from autotune.errors import InputError
from autotune.study.options import Options

if TYPE_CHECKING:
    from autotune.report.progress import Progress
    from autotune.store import StoredStudy
    from autotune.study.study_file import Request

File = Annotated[
    str,
    typer.Argument(
        help="A launch file (path, https URL or @registry/name), container:NAME, org/model or a study file."
    ),
]


@with_options
def plan(file: File, as_json: Json = False, *, options: Options) -> None:
    """Show what would run, how long it takes and what is missing. Boots nothing."""
    from autotune.cli.plan_view import plan_document, plan_lines
    from autotune.study.plan import make_plan
    from autotune.study.setup import draft_study
    from autotune.study.study_file import read_request

    planned = make_plan(draft_study(read_request(file, options)))
    if as_json:
        print_json(plan_document(planned))
    else:
        say("\n".join(plan_lines(planned)))


@with_options
def start(file: File, as_json: Json = False, *, options: Options) -> None:
    """Tune a recipe."""
    from autotune.study.study_file import read_request

    _start(read_request(file, options), as_json)


@with_options
def demo(as_json: Json = False, *, options: Options) -> None:
    """Run a real study on this machine's CPU, with llama.cpp and a small model."""
    from autotune.demo import prepare_demo
    from autotune.study.study_file import read_request

    if options.hosts:
        raise InputError("--host: the demo's engine and model are on this machine, so it runs here. Leave --host out.")
    prepared = prepare_demo(launcher=options.launcher, say=tell if as_json else say)
    request = read_request(str(prepared.study_file), options)
    # A budget replaces the demo's own number of trials.
    _start(
        replace(request, options=replace(request.options, trials=options.trials)) if options.budget else request,
        as_json,
    )


@with_options
def compare(
    recipes: Annotated[list[str], typer.Argument(help="Two or more recipes; the first is the baseline.")],
    as_json: Json = False,
    *,
    options: Options,
) -> None:
    """Rank several recipes, with interleaved repeats."""
    from autotune.study.study_file import Request

    if len(recipes) < 2:
        raise InputError("compare needs at least two recipes. To tune one, use `autotune study start`.")
    _start(Request(tuple(recipes), replace(options, racing=False)), as_json)


@with_options
def resume(name: Name = None, as_json: Json = False, *, options: Options) -> None:
    """Go on with a study, extend it with new totals, or join it as a further worker."""
    from autotune.store import find_study
    from autotune.study import running

    stored = find_study(name, options.storage)
    _follow(lambda progress: running.resume(stored, options, progress), as_json)


def _start(request: "Request", as_json: bool) -> None:
    from autotune.study import running
    from autotune.study.setup import draft_study

    draft = draft_study(request)
    _follow(lambda progress: running.start(draft, progress), as_json)


def _follow(run: Callable[["Progress"], "StoredStudy"], as_json: bool) -> None:
    from autotune.report.progress import Progress
    from autotune.study.running import RunFailed

    try:
        with Progress(console(stderr=as_json)) as progress:
            study = run(progress).load()
    except RunFailed as failure:
        if as_json:
            print_study(failure.stored.load(), as_json=True)
        raise
    except KeyboardInterrupt:
        tell("Stopped. Every finished trial is kept; `autotune study resume` goes on from here.")
        raise
    if as_json or study.state != "running":
        print_study(study, as_json=as_json)
    if study.state == "running":
        advice = f"Study {study.name} goes on in the background; see `autotune study status` and `autotune study stop`."
    else:
        advice = "\nNext: `autotune study export -o tuned.yaml`, `autotune study report` or `autotune ui`."
    say(advice, stderr=as_json)


def stop(name: Name = None, storage: Storage = None) -> None:
    """End a running study, and remove any server that it left. It can be resumed."""
    from autotune.store import find_study
    from autotune.study import stopping

    stored = find_study(name, storage)
    if stopping.stop(stored, say):
        say(f"Stopped {stored.name}. `autotune study resume {stored.name}` goes on from here.")
    else:
        say(f"Study {stored.name} was not running.")


def delete(
    name: Annotated[str, typer.Argument(help="The study.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    storage: Storage = None,
) -> None:
    """Remove a study's trials, logs and reports. Its runs in MLflow stay."""
    from autotune.store import find_study
    from autotune.study import stopping

    stored = find_study(name, storage)
    if sys.stdin.isatty() and sys.stdout.isatty() and not yes:
        typer.confirm(f"Delete {stored.name} and its {len(stored.load().trials)} trials for good?", abort=True)
    stopping.delete(stored, say)
    say(f"Deleted {stored.name}.")
