"""A CPU build of llama.cpp from conda-forge, installed without conda."""

from __future__ import annotations

import asyncio
import platform
import sys
import tempfile
from pathlib import Path

from autotune.demo.cache import Say, cached
from autotune.demo.extra import require_extra
from autotune.errors import AutotuneError, InputError

# Pinned, because llama.cpp renames its flags often.
BUILD = "9222"
SUBDIRS = {
    ("linux", "x86_64"): "linux-64",
    ("linux", "aarch64"): "linux-aarch64",
    ("darwin", "x86_64"): "osx-64",
    ("darwin", "arm64"): "osx-arm64",
}


def llama_prefix(say: Say) -> Path:
    """The folder whose bin/ holds llama-server and llama-quantize."""
    subdir = conda_subdir(sys.platform, platform.machine())
    return cached(f"llama.cpp-{BUILD}-{subdir}", lambda draft: _install(subdir, draft, say), say)


def conda_subdir(system: str, machine: str) -> str:
    if (system, machine) not in SUBDIRS:
        raise InputError(
            f"The demo runs on Linux and macOS, on x86-64 or Arm, and this is {system} on {machine}. "
            "Run `autotune study start` on a recipe of your own instead."
        )
    return SUBDIRS[system, machine]


def packages_for(subdir: str) -> list[str]:
    """On Linux these include a C library and a shell, from which the image is made."""
    for_image = [f"sysroot_{subdir} 2.28.*", "bash", "coreutils", "grep", "sed"] if subdir.startswith("linux") else []
    return [f"llama.cpp =={BUILD} cpu*", *for_image]


def _install(subdir: str, prefix: Path, say: Say) -> None:
    require_extra()
    from rattler import Gateway, VirtualPackage, exceptions, install, solve

    async def fetch(downloads: Path) -> None:
        gateway = Gateway(cache_dir=downloads / "index")
        records = await solve(["conda-forge"], packages_for(subdir), gateway, virtual_packages=VirtualPackage.detect())
        say(f"Downloading {sum(record.size or 0 for record in records) / 1e6:.0f} MB.")
        # The programs find their libraries by relative paths, so the prefix can be renamed afterwards.
        await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)

    say(f"Getting llama.cpp build {BUILD} from conda-forge (first run only).")
    try:
        with tempfile.TemporaryDirectory(dir=prefix) as downloads:
            asyncio.run(fetch(Path(downloads)))
    except exceptions.SolverError as error:
        raise AutotuneError(
            f"conda-forge has no CPU build {BUILD} of llama.cpp that fits this {subdir} machine "
            f"({_one_line(error)}). Run `autotune study start` on a recipe of your own instead."
        ) from error
    except (exceptions.GatewayError, exceptions.FetchRepoDataError, exceptions.InstallerError) as error:
        raise AutotuneError(
            f"The demo could not get llama.cpp from conda-forge ({_one_line(error)}). Check the network, any proxy "
            "(HTTPS_PROXY) and the free disk space, then run it again. Only the first run needs the network."
        ) from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
