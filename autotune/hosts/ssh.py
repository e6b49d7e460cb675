"""Command lines for the system's ssh, which reads the user's own configuration."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from autotune.errors import HostUnavailable, InputError

_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "ControlMaster=yes",
    "ControlPersist=no",  # a master in the background would outlive us, and its forwards with it
    "ClearAllForwardings=yes",  # the user's own forwards may be in use by another session
    "RemoteCommand=none",
    "StreamLocalBindUnlink=yes",
)
# A socket's path is limited to about 100 bytes, and a Mac's own temporary folder takes half of them.
_SHORT_ROOT = Path("/tmp")


class Ssh:
    """One ssh destination, with the private folder that holds its control socket."""

    def __init__(self, destination: str) -> None:
        if not re.fullmatch(r"[\w\[][\w.@:%+/\[\]-]*", destination):
            raise InputError(
                f"--host {destination!r} is not an ssh destination. Give a name from your ssh config, "
                "user@address, or ssh://user@address:port."
            )
        if not shutil.which("ssh"):
            raise InputError(f"--host {destination} needs ssh, which is not on PATH. Install the OpenSSH client.")
        _remove_stale_folders()
        self._destination = destination
        self.folder = Path(tempfile.mkdtemp(prefix=f"autotune-ssh-{os.getpid()}-", dir=_SHORT_ROOT))
        self._control = self.folder / "control"

    def master(self, remote: Sequence[str]) -> list[str]:
        """Runs `remote` and carries the forwards, which therefore end when its input does."""
        self._control.unlink(missing_ok=True)
        options = [word for option in _OPTIONS for word in ("-o", option)]
        return ["ssh", "-T", "-x", *options, "-S", str(self._control), "--", self._destination, shlex.join(remote)]

    def change_forward(self, forward: str, action: str = "forward") -> None:
        command = ["ssh", "-F", os.devnull, "-S", str(self._control), "-O", action, "-L", forward]
        try:
            subprocess.run(
                [*command, "--", self._destination],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=20,
                check=True,
                start_new_session=True,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            reason = " ".join((error.stderr or b"no answer").decode(errors="replace").split())
            raise HostUnavailable(f"ssh could not forward a port to {self._destination}: {reason}") from None

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def advice(destination: str, complaint: str) -> str:
    if "python3" in complaint:
        return "Install python3, 3.9 or later, there; it needs no packages."
    if "Host key" in complaint:
        return f"Run `ssh {destination}` once, and check its key."
    if "Permission denied" in complaint:
        return f"autotune cannot type a password: run `ssh-copy-id {destination}`, or `ssh-add` your key."
    return f"Check that `ssh {destination} true` works without a prompt."


def _remove_stale_folders() -> None:
    """Remove the folders of runs that were killed."""
    for folder in _SHORT_ROOT.glob("autotune-ssh-*-*"):
        try:
            os.kill(int(folder.name.split("-")[2]), 0)
        except ProcessLookupError:
            shutil.rmtree(folder, ignore_errors=True)
        except (PermissionError, ValueError):
            continue
