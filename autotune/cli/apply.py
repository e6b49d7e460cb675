"""`autotune study apply`."""

import sys
from typing import Annotated

import typer

from autotune.cli.flags import Name, Storage
from autotune.cli.output import say
from autotune.cli.unattended import unattended
from autotune.errors import InputError


def apply(
    name: Name = None,
    trial: Annotated[int | None, typer.Option(metavar="N", help="This trial, whatever the verdict.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Bring the earlier container back.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    storage: Storage = None,
) -> None:
    """Replace the container that a study was made from with the winner.

    The earlier container is kept, and comes back by itself if the new one does not start or fails the checks.
    """
    from autotune.store import find_study
    from autotune.study.apply import applying, undoing

    if undo and trial is not None:
        raise InputError("--undo brings the earlier container back, so it takes no --trial. Give only one.")
    has_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()

    def confirm(question: str) -> None:
        if not yes and not has_terminal:
            raise InputError(
                f"{question}\nThere is no terminal to ask on, so nothing was changed. To agree, add --yes."
            )
        if not yes and not typer.confirm(question, err=True):
            raise InputError("Nothing was changed.")

    with unattended():
        try:
            if undo:
                undoing.undo(name, confirm=confirm, say=say)
            else:
                applying.apply(find_study(name, storage), trial, confirm=confirm, say=say)
        except applying.Managed as refusal:
            print(refusal.export, end="")
            raise
