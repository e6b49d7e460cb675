"""Tells one build of a server's program from another."""

from __future__ import annotations

import hashlib
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from autotune.hosts.agent import machine

# Run by the program's own Python. It finds the packages without importing them, which would take half a minute.
# The first package is read whole, so that a patch shows; of the others, their versions and compiled parts.
_LIST_PACKAGES = """
import importlib.util, pathlib, sys
for name in sys.argv[1:]:
    spec = importlib.util.find_spec(name)
    for folder in (spec and spec.submodule_search_locations) or ():
        for file in sorted(pathlib.Path(folder).rglob("*")):
            if file.suffix == ".so":
                print(file.name, file.stat().st_size, flush=True)
            elif file.suffix == ".py" and (name == sys.argv[1] or "version" in file.name):
                sys.stdout.buffer.write(file.read_bytes())
"""
_LIBRARIES = re.compile(r"lib(llama|ggml|mtmd)")


def digest(program: str, path: str | None, packages: list[str]) -> str | None:
    """Return a digest of the program, llama.cpp's libraries beside it, and those of `packages` that its Python has."""
    found = machine.which(program, path)
    if not found:
        return None
    total, file = hashlib.sha256(), Path(found).resolve()
    neighbours = [*file.parent.glob("lib*"), *file.parent.parent.glob("lib/lib*")] if "llama" in file.name else []
    for part in [file, *sorted(one for one in neighbours if _LIBRARIES.match(one.name) and not one.is_symlink())]:
        with suppress(OSError), part.open("rb") as opened:
            while data := opened.read(1 << 20):
                total.update(data)
    python = found if Path(found).name.startswith("python") else machine.python_of(found)
    if python:
        command = [python, "-c", _LIST_PACKAGES, *packages]
        total.update(subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=80).stdout)
    return total.hexdigest()[:16]
