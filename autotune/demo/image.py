"""A container image of llama-server, assembled from the conda prefix so that no registry is needed."""

from __future__ import annotations

import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

import docker
from docker.errors import DockerException
from requests import RequestException

from autotune.demo.cache import Say, cache_folder, locked
from autotune.demo.llama import BUILD
from autotune.errors import AutotuneError

REPOSITORY = "autotune-demo"
# Raise the last figure whenever the contents change, since an image that exists is never rebuilt.
TAG = f"{BUILD}-1"
IMAGE = f"{REPOSITORY}:{TAG}"

PROGRAMS = (
    *("llama-server", "bash", "grep", "sed", "basename", "cat", "chmod", "cp", "date", "dirname", "echo", "env"),
    *("false", "head", "id", "ln", "ls", "mkdir", "mv", "rm", "sleep", "tail", "tee", "touch", "true"),
)
# MKL opens these while it runs, so the loader does not list them. MKL_ENV keeps it from asking for the other 600 MB.
MKL_PARTS = ("core", "intel_lp64", "gnu_thread", "def", "avx2")
MKL_ENV = ("MKL_THREADING_LAYER=GNU", "MKL_ENABLE_INSTRUCTIONS=AVX2")
FOLDERS = {"usr": 0o755, "usr/bin": 0o755, "usr/lib": 0o755, "etc": 0o755, "root": 0o755, "tmp": 0o1777}
LINKS = {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib", "usr/bin/sh": "bash"}
TEXTS = {"etc/passwd": b"root:x:0:0:root:/root:/bin/bash\n", "etc/group": b"root:x:0:\n"}
UNIX_SOCKET_URL = "http+docker://localhost"


def why_no_docker() -> str | None:
    """None if a Docker engine on this machine answers, and can run the programs that were fetched for it."""
    if sys.platform != "linux":
        return "the demo's image can only be built on Linux"
    try:
        with closing(docker.from_env(timeout=10)) as client:
            client.ping()
            return None if client.api.base_url == UNIX_SOCKET_URL else "Docker's engine is not on a local socket"
    except (DockerException, RequestException) as error:
        return "this user may not use Docker" if "Permission denied" in str(error) else "Docker does not answer"


def ensure_image(llama_prefix: Path, say: Say) -> str:
    """The image's name, once the engine has it."""
    try:
        with closing(docker.from_env(timeout=900)) as client:
            if not client.api.images(IMAGE):
                with locked("image", say):
                    if not client.api.images(IMAGE):
                        say(f"Building the image {IMAGE} (first run only).")
                        _import(client, llama_prefix)
    except (DockerException, RequestException, OSError, subprocess.CalledProcessError) as error:
        raise AutotuneError(
            f"The image {IMAGE} could not be built ({error}). Check the free disk space, or run the demo without a "
            "container: autotune demo --launcher process"
        ) from error
    return IMAGE


def _import(client: docker.DockerClient, prefix: Path) -> None:
    changes = [f"ENV PATH=/usr/bin {' '.join(MKL_ENV)}", "WORKDIR /workspace", 'CMD ["bash"]']
    with tempfile.TemporaryFile(dir=cache_folder()) as archive:
        _write_root(archive, prefix)
        archive.seek(0)
        events = client.api.import_image_from_data(archive, repository=REPOSITORY, tag=TAG, changes=changes)
    for event in map(json.loads, events.splitlines()):
        if "error" in event:
            raise DockerException(event["error"])


def _write_root(archive: IO[bytes], prefix: Path) -> None:
    programs = [prefix / "bin" / name for name in PROGRAMS]
    libraries = {path.name: path for path in _libraries(prefix, programs)}
    files = {f"usr/bin/{p.name}": p for p in programs} | {f"usr/lib/{name}": p for name, p in libraries.items()}
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, mode in FOLDERS.items():
            tar.addfile(_entry(name, tarfile.DIRTYPE, mode=mode))
        for name, target in LINKS.items():
            tar.addfile(_entry(name, tarfile.SYMTYPE, target=target))
        for name, text in TEXTS.items():
            tar.addfile(_entry(name, tarfile.REGTYPE, mode=0o644, size=len(text)), io.BytesIO(text))
        for name, path in files.items():
            with path.open("rb") as content:
                tar.addfile(_entry(name, tarfile.REGTYPE, size=path.stat().st_size), content)


def _entry(name: str, kind: bytes, *, mode: int = 0o755, size: int = 0, target: str = "") -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.size, entry.linkname = kind, mode, size, target
    return entry


def _libraries(prefix: Path, programs: list[Path]) -> Iterator[Path]:
    """What `programs` load, as conda-forge's own loader resolves it. Nothing is taken from this machine's system."""
    loader = next(prefix.glob("*-conda-linux-gnu/sysroot/lib64/ld-linux-*.so.?"))
    yield loader
    for part in MKL_PARTS:
        yield from prefix.glob(f"lib/libmkl_{part}.so.*")
    for program in programs:
        command = [str(loader), "--inhibit-cache", "--library-path", str(loader.parent), "--list", str(program)]
        listing = subprocess.run(command, capture_output=True, text=True, check=True, env={}).stdout
        yield from map(Path, re.findall(r"=> (/.+) \(0x", listing))
