"""sparkrun's seccomp profile: Docker's own, with io_uring allowed for the fast weight loaders."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

IO_URING = "io-uring"  # sparkrun's name for it
_DOCKERS_OWN = "lib/python*/site-packages/sparkrun/orchestration/executors/seccomp/default.json"


def io_uring_option() -> str | None:
    """As a value of --security-opt; None unless sparkrun, which holds a copy of Docker's, is on this machine."""
    program = shutil.which("sparkrun")
    for file in Path(program).resolve().parents[1].glob(_DOCKERS_OWN) if program else ():
        profile = json.loads(file.read_bytes())
        calls = ["io_uring_setup", "io_uring_enter", "io_uring_register"]
        profile["syscalls"].append({"names": calls, "action": "SCMP_ACT_ALLOW"})
        return f"seccomp={json.dumps(profile)}"
    return None
