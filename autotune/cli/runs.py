"""Commands that plan, start and end studies."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.flags import Json, Name, Storage, with_options
from autotune.cli.output import console, print_json, print_study, say, tell
from autotune.cli.unattended import unattended
from autotune.errors import DamagedStudy, InputError
from autotune.records import LOCAL
from autotune.study.options import Options

if TYPE_CHECKING:
    from autotune.report.progress import Progress
    from autotune.spaces.relatives import Relative
    from autotune.store import StoredStudy
    from autotune.study.consent import Consent
    from autotune.study.study_file import StudyRequest

_FILE = "A launch file (path, https URL or @registry/name), container:NAME, org/model or a study file."
Yes = Annotated[
    bool,
    typer.Option("--yes", "-y", help="Do not ask before a recipe runs or mounts things on the host, or a pause."),
]


@with_options
def plan(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help=f"{_FILE} Several are a comparison; none lists what is running."),
    ] = None,
    as_json: Json = False,
    *,
    options: Options,
) -> None:
    """Show what would run, how long it takes and what is missing. Boots nothing."""
    from autotune.sources.listing import listing, servers_document
    from autotune.study.study_file import read_request

    if files:
        _plan(read_request(files[0], options) if len(files) == 1 else _comparison(files, options), as_json)
    elif as_json:
        print_json(servers_document(options.hosts or (LOCAL,)))
    else:
        say(listing(options.hosts or (LOCAL,)))


@with_options
def start(
    file: Annotated[str, typer.Argument(help=_FILE)], as_json: Json = False, yes: Yes = False, *, options: Options
) -> None:
    """Tune a recipe."""
    from autotune.study.study_file import read_request

    _start(read_request(file, options), options, as_json, yes)


@with_options
def demo(as_json: Json = False, *, options: Options) -> None:
    """Run a real study on this machine's CPU, with a small model."""
    from autotune.demo import prepare_demo
    from autotune.study.study_file import read_request

    if options.hosts:
        raise InputError("--host: the demo's engine and model are on this machine, so it runs here. Leave --host out.")
    with unattended():
        prepared = prepare_demo(launcher=options.launcher, say=tell if as_json else say)
    request = read_request(str(prepared.study_file), options)
    if options.budget or options.until:
        # A limit of time replaces the demo's own number of trials.
        request = replace(request, options=replace(request.options, trials=options.trials))
    _start(request, options, as_json, yes=True)  # its recipe is autotune's own


@with_options
def compare(
    recipes: Annotated[list[str], typer.Argument(help="Two or more recipes; each is set against the first.")],
    only_plan: Annotated[bool, typer.Option("--plan", help="Show what would run, and boot nothing.")] = False,
    as_json: Json = False,
    yes: Yes = False,
    *,
    options: Options,
) -> None:
    """Rank several recipes, with interleaved repeats."""
    if len(recipes) < 2:
        raise InputError("compare needs at least two recipes. To tune one, use `autotune study start`.")
    if only_plan:
        _plan(_comparison(recipes, options), as_json)
    else:
        _start(_comparison(recipes, options), options, as_json, yes)


@with_options
def resume(
    name: Name = None,
    as_json: Json = False,
    yes: Yes = False,
    only_tries: Annotated[bool, typer.Option("--only-tries", hidden=True)] = False,  # how a try is detached
    *,
    options: Options,
) -> None:
    """Go on with a study, extend it, or join it from another host."""
    from autotune.store import find_study
    from autotune.study import running

    stored = find_study(name, options.storage)
    if only_tries:
        _follow(partial(running.take_up, stored, stored.header.goal, options, only_tries=True), options, False, yes)
    else:
        _follow(partial(running.resume, stored, options), options, as_json, yes)


@with_options
def try_(name: Name = None, as_json: Json = False, yes: Yes = False, *, options: Options) -> None:
    """Boot your recipe with your own --set changes next.

    A study that is not running is resumed for it.
    """
    from autotune.store import find_study
    from autotune.study.tries import try_settings

    stored = find_study(name, options.storage)
    _follow(partial(try_settings, stored, options), options, as_json, yes)


def _comparison(recipes: list[str], options: Options) -> "StudyRequest":
    from autotune.study.study_file import StudyRequest

    for option in options.given():
        if "compare" not in option.also:
            raise InputError(f"--{option.flag}: several files are a comparison, which has no search. Leave it out.")
    return StudyRequest(tuple(recipes), replace(options, racing=False))


def _plan(request: "StudyRequest", as_json: bool) -> None:
    from autotune.cli.plan_view import plan_document, plan_lines
    from autotune.study.earlier_study import earlier_study, succeeding
    from autotune.study.plan import make_plan
    from autotune.study.setup import set_up_study

    new = set_up_study(request)
    planned = make_plan(replace(new, study=succeeding(new.study, earlier_study(new.options))))
    if as_json:
        print_json(plan_document(planned))
    else:
        say("\n".join(plan_lines(planned)))


def _start(request: "StudyRequest", typed: Options, as_json: bool, yes: bool) -> None:
    from autotune.study import running
    from autotune.study.setup import offer_a_drafter, set_up_study

    new = set_up_study(request)
    if sys.stdin.isatty() and sys.stderr.isatty():
        new = offer_a_drafter(new, _agrees_to_download)
    _follow(partial(running.start, new), typed, as_json, yes)


def _agrees_to_download(drafter: "Relative") -> bool:
    from autotune.report.wording import file_size

    size = file_size(drafter.size_bytes) if drafter.size_bytes else "size unknown"
    tell(f"{drafter.name} is a {drafter.method} drafter for this model, named by {drafter.source}.")
    return typer.confirm(f"A drafter is often the largest gain. Download it ({size}) and try it too?", err=True)


def _follow(run: Callable[["Progress", "Consent"], "StoredStudy"], typed: Options, as_json: bool, yes: bool) -> None:
    """Run a study with a display, and print its result. `typed` are the options from the command line alone."""
    from autotune.report.next_steps import after_a_run
    from autotune.report.progress import Progress
    from autotune.report.review import Review
    from autotune.report.wording import printable
    from autotune.study.consent import Consent
    from autotune.study.running import RunFailed

    display = ExitStack()

    def ask(question: str) -> bool:
        display.close()  # the live view would draw over the question
        agrees = typer.confirm(printable(question), err=True)
        display.enter_context(progress)
        return agrees

    has_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    consent = Consent(yes, ask if has_terminal else None, typed_on_end=bool(typed.on_end))
    with unattended():
        try:
            with display:
                progress = display.enter_context(Progress(console(stderr=as_json)))
                study = run(progress, consent).load()
        except RunFailed as failure:
            if as_json:
                print_study(failure.stored.load(), as_json=True)
            raise
        except KeyboardInterrupt:
            tell("Stopped. Every finished trial is kept; `autotune study resume` goes on from here.")
            raise
        if study.state == "running":
            advice = f"Study {study.name} goes on; see `autotune study status` and `autotune study stop`."
        else:
            advice = after_a_run(Review(study))
        if as_json or study.state != "running":
            print_study(study, as_json=as_json)
        say(advice, stderr=as_json)


def stop(name: Name = None, storage: Storage = None) -> None:
    """End a running study, and remove any server that it left. It can be resumed."""
    from autotune.store import find_study
    from autotune.study import stopping

    stored = find_study(name, storage)
    with unattended():
        if stopping.stop(stored, say):
            say(f"Stopped {stored.name}. `autotune study resume {stored.name}` goes on from here.")
        else:
            say(f"Study {stored.name} was not running.")


def logs(
    name: Name = None,
    trial: Annotated[int | None, typer.Option(metavar="N", help="This trial, not the latest.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on as it grows; with no --trial, into each next trial.")
    ] = False,
    storage: Storage = None,
) -> None:
    """Print a trial's server log."""
    from autotune.report.wording import printable
    from autotune.store import find_study
    from autotune.study.logs import log_lines

    for line in log_lines(find_study(name, storage), trial, follow=follow, announce=tell):
        print(printable(line), flush=follow)


def delete(
    name: Annotated[str, typer.Argument(help="The study.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    storage: Storage = None,
) -> None:
    """Remove a study's trials, logs and reports. Its runs in MLflow stay."""
    from autotune.store.catalogue import locate
    from autotune.study import stopping

    store, name = locate(name, storage)
    if sys.stdin.isatty() and sys.stdout.isatty() and not yes:
        typer.confirm(f"Delete {name} and all its trials for good?", abort=True)
    try:
        stopping.delete(store.get(name), say, regardless=yes)
    except DamagedStudy:
        store.delete(name)
        say("It was too damaged to tell which folder is its own, so its logs and reports stay.")
    say(f"Deleted {name}.")
