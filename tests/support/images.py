"""Small images, built from this machine's own files, in which the scripted server stands in for vLLM and SGLang."""

import functools
import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import docker

from tests.support import scripted_server
from tests.support.needs import need

PROGRAMS = (
    *("bash", "sh", "base64", "cat", "chmod", "cp", "date", "env", "grep", "head", "id", "ln", "ls", "mkdir", "mv"),
    *("kill", "nohup", "rm", "setsid", "sleep", "tail", "timeout", "touch", "tr"),
)
_UNUSED = re.compile(
    r"site-packages|/tests?\b|idlelib|tkinter|lib2to3|ensurepip|config-3|\.opt-\d|pydoc|distutils|_test"
)


@functools.cache
def docker_client():
    try:
        client = docker.from_env()
        client.ping()
    except (docker.errors.DockerException, OSError):
        return None
    return client


def need_docker():
    need(docker_client(), "Docker")
    return docker_client()


def scripted_image(*, entrypoint=None, bash=True):
    """The tag of an image with `vllm`, `sglang` and `python3`. SCRIPTED_SERVER in its environment holds the script."""
    need_docker()
    return _built(tuple(entrypoint or ()), bash)


@functools.cache
def _built(entrypoint, bash):
    sources = [Path(__file__), *sorted(scripted_server.FOLDER.glob("*.py"))]
    digest = hashlib.sha256(repr((entrypoint, bash, sys.version, [p.read_text() for p in sources])).encode())
    repository, tag = "autotune-scripted", digest.hexdigest()[:12]
    if not docker_client().images.list(f"{repository}:{tag}"):
        changes = ["ENV PATH=/opt/shims:/usr/bin:/bin", "WORKDIR /workspace"]
        changes += [f"ENTRYPOINT {list(entrypoint)}".replace("'", '"')] if entrypoint else []
        with tempfile.TemporaryDirectory() as folder:
            packed = _pack(Path(folder), [name for name in PROGRAMS if bash or name != "bash"])
            docker_client().api.import_image_from_file(str(packed), repository, tag, changes=changes)
    return f"{repository}:{tag}"


def _pack(folder, programs):
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    found = {name: shutil.which(name) for name in programs}
    linked = [python, *found.values(), *library.glob("lib-dynload/*.so")]
    listing = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    scripted_server.write_shims(folder / "shims", python=python, support="/opt")
    with tarfile.open(folder / "root.tar", "w", dereference=True) as archive:
        for name, mode in (("tmp", 0o1777), ("root", 0o700), ("workspace", 0o755)):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, mode
            archive.addfile(entry)
        for name, path in found.items():
            archive.add(path, f"bin/{name}")
        for name, text in (("passwd", "root:x:0:0::/root:/bin/sh\n"), ("group", "root:x:0:\n")):
            (folder / name).write_text(text)
            archive.add(folder / name, f"etc/{name}")
        archive.add(found["env"], "usr/bin/env")
        for path in {python, *re.findall(r"(/\S+) \(0x", listing)}:
            archive.add(path)
        archive.add(library, filter=lambda entry: None if _UNUSED.search(entry.name) else entry)
        archive.add(folder / "shims", "opt/shims")
        archive.add(scripted_server.FOLDER, "opt/scripted_server")
    return folder / "root.tar"
