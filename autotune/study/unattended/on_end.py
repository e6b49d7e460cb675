"""--on-end: the owner's command, run once for each run of a study, whoever sees that run end."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.files import write_text
from autotune.recipes import without_secrets
from autotune.report import wording
from autotune.report.review import Review
from autotune.secrets import Secrets
from autotune.store import StoredStudy, home
from autotune.store.home import state_folder

_GIVEN, _DUE = "on-end.json", "on-end-due"
_SHOWN_LINES = 20


def unattended_folder(stored: StoredStudy) -> Path:
    return state_folder(stored.header) / "unattended"


def remember(stored: StoredStudy, command: str | None) -> None:
    """Call where it is given. It may hold a token, so the store has it masked and a private file has it whole."""
    if command:
        unattended_folder(stored).mkdir(parents=True, exist_ok=True)
        given = {"command": command, "folder": str(Path.cwd())}
        write_text(unattended_folder(stored) / _GIVEN, json.dumps(given), mode=0o600)


def promise(stored: StoredStudy) -> None:
    """Make the command due, but only on the machine where it was given: a shared store runs nothing on another."""
    if (unattended_folder(stored) / _GIVEN).exists():
        write_text(unattended_folder(stored) / _DUE, "")


def claim(stored: StoredStudy) -> bool:
    """Say whether it is due, and so this process's to run. While other workers go on, it is the last one's."""
    with suppress(AutotuneError):  # a database that is down has no workers
        if stored.live_workers():
            return False
    try:
        (unattended_folder(stored) / _DUE).unlink()
    except OSError:
        return False
    return True


def run(stored: StoredStudy, say: Callable[[str], None]) -> None:
    """Run the --on-end command. A command that fails is reported, and changes nothing about the study."""
    given = json.loads((unattended_folder(stored) / _GIVEN).read_bytes())
    command, folder = given["command"], Path(given["folder"])
    masked, found = without_secrets(command)
    secrets = Secrets(found)
    about = {"AUTOTUNE_STUDY": stored.name, "AUTOTUNE_VERDICT": _verdict(stored), "AUTOTUNE_HOME": str(home())}
    say(f"Running --on-end: {secrets.scrub(masked)}")
    # To a file, because a server that the command leaves running would hold a pipe open for ever.
    with tempfile.TemporaryFile() as output:
        status = subprocess.call(
            ["sh", "-c", command],
            cwd=folder if folder.is_dir() else None,
            env={**os.environ, **about},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    for line in lines[-_SHOWN_LINES:]:
        say(f"  {wording.printable(secrets.scrub(line))}")
    if status:
        say(f"The --on-end command failed with exit status {status}.")


def _verdict(stored: StoredStudy) -> str:
    with suppress(AutotuneError):  # the notice matters most when the database has failed
        if verdict := Review(stored.load()).findings.verdict:
            return verdict.kind
    return "none"
