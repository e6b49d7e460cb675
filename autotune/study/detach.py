"""Hand a stored study to a process that outlives the terminal."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.store import StoredStudy, home
from autotune.study.options import Options


def output_file(stored: StoredStudy) -> Path:
    return stored.folder / "output.log"


def detach(stored: StoredStudy, options: Options, secrets: Mapping[str, str], *, only_tries: bool = False) -> None:
    """Returns once the new process is at work. Secrets reach it by its environment, never its command line."""
    addresses = {"AUTOTUNE_STORAGE": options.storage, "MLFLOW_TRACKING_URI": options.tracking_uri}
    environment = {**os.environ, **secrets, **{name: url for name, url in addresses.items() if url}}
    command = [sys.executable, "-P", "-m", "autotune", "study", "resume", stored.name]
    command += [f"--host={host}" for host in options.hosts or ()]
    if only_tries:
        command.append("--only-tries")
    output_file(stored).parent.mkdir(parents=True, exist_ok=True)
    with output_file(stored).open("ab") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**environment, "AUTOTUNE_HOME": str(home())},
            start_new_session=True,
        )
    while child.poll() is None and all(worker.pid != child.pid for worker in stored.live_workers()):
        time.sleep(0.1)
    if child.returncode:
        last_line = output_file(stored).read_text(errors="replace").strip().rpartition("\n")[2]
        raise AutotuneError(f"The detached study ended at once (see {output_file(stored)}). {last_line}")
