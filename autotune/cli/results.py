"""Commands that read a stored study."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from autotune.cli.flags import Json, Name, Storage
from autotune.cli.output import console, print_json, print_study, say, tell, wrote

Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write it.")]

if TYPE_CHECKING:
    from autotune.records import Study


def status(name: Name = None, as_json: Json = False, storage: Storage = None) -> None:
    """Show how far a study has come, and what it is doing."""
    from autotune.report.documents import status_document
    from autotune.report.terminal import show_status

    study = _loaded(name, storage)
    if as_json:
        print_json(status_document(study))
    else:
        show_status(console(), study)


def show(name: Name = None, as_json: Json = False, storage: Storage = None) -> None:
    """Show the verdict, the front, every trial, and which knob did what."""
    print_study(_loaded(name, storage), as_json=as_json)


def _loaded(name: str | None, storage: str | None) -> "Study":
    """Load a study, and warn if it was killed while the owner's own server was paused."""
    from autotune.store import find_study

    stored = find_study(name, storage)
    study = stored.load()
    if study.launch.pause:
        from autotune.study.unattended import still_paused  # Docker's SDK is slow to load

        if warning := still_paused(stored):
            tell(f"Warning: {warning}")
    return study


def list_studies(as_json: Json = False, storage: Storage = None) -> None:
    """List the studies, oldest first."""
    from autotune import store
    from autotune.report.documents import status_document
    from autotune.report.terminal import show_studies

    found, problems = store.list_studies(storage)
    studies = [stored.load() for stored in found]
    for problem in problems:
        tell(problem)
    if as_json:
        print_json([status_document(study) for study in studies])
    elif studies or not problems:
        show_studies(console(), studies)


def report(
    name: Name = None,
    format: Annotated[
        Literal["html", "markdown", "post", "csv"] | None,
        typer.Option(help="`post` is one screen for a forum. Default: by the file's name, or else html."),
    ] = None,
    output: Output = None,
    storage: Storage = None,
) -> None:
    """Write a page, a forum post or a table of the trials."""
    from autotune.report.export_report import FILE_NAMES, format_of, write_report
    from autotune.store import find_study
    from autotune.study.export import original_and_tuned

    stored = find_study(name, storage)
    study = stored.load()
    format = format or format_of(output)
    original, tuned = original_and_tuned(study) or (None, None)
    path = output or stored.folder / FILE_NAMES[format]
    say(str(write_report(study, format, path, tuned=tuned, original=original)))


def export(
    name: Name = None,
    trial: Annotated[int | None, typer.Option(metavar="N", help="This trial, not the verdict's.")] = None,
    pick: Annotated[
        Literal["best", "fastest", "quality"], typer.Option(help="The verdict's trial, the fastest, or the most exact.")
    ] = "best",
    workload: Annotated[str | None, typer.Option(metavar="NAME", help="The winner on this workload.")] = None,
    format: Annotated[Literal["recipe", "docker"] | None, typer.Option(help="Default: that of your own file.")] = None,
    output: Output = None,
    storage: Storage = None,
) -> None:
    """Give your own recipe back with the winning settings."""
    from autotune.store import find_study
    from autotune.study.export import export_study, save_recipe

    study = find_study(name, storage).load()
    folder = output.absolute().parent if output else None
    exported = export_study(study, trial=trial, pick=pick, workload=workload, format=format, folder=folder)
    if output:
        say(wrote(output, save_recipe(exported.text, output, study.sources.values())))
    else:
        print(exported.text, end="")
    say(exported.summary, stderr=not output)
    for warning in exported.warnings:
        tell(f"Warning: {warning}")


def ui(
    name: Name = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 5000, or a free one.")] = None,
    tracking_uri: Annotated[str | None, typer.Option(metavar="URI", help="Another MLflow to mirror to.")] = None,
    storage: Storage = None,
) -> None:
    """Serve MLflow on loopback, and print the links to a study."""
    from autotune.store import find_study
    from autotune.study.mirroring import open_ui
    from autotune.study.options import read_options

    open_ui(find_study(name, storage), read_options({"tracking_uri": tracking_uri}).tracking_uri, port, say)
