"""Where a launch's weights lie on the host, and how they get there."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from autotune.engines import Weights, engine_for
from autotune.hosts.agent import machine
from autotune.hosts.agent import weights as disk
from autotune.hosts.host import Host
from autotune.launch import Launch
from autotune.launchers.docker import seccomp
from autotune.launchers.docker.flags import apply_flags
from autotune.launchers.docker.layout import Layout, add_caches, in_home
from autotune.recipes.conventions import conventions_of

_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")
# Run wherever huggingface_hub is, with the repository, revision, quantisation and cache as arguments.
FETCH_SCRIPT = """
import sys
from huggingface_hub import list_repo_files, snapshot_download
repo, revision, quant, cache = (word or None for word in sys.argv[1:])
names = list_repo_files(repo, revision=revision)
kinds = {name.rpartition(".")[2] for name in names}
if not quant and "gguf" in kinds and "safetensors" not in kinds:
    quant = "Q4_K_M"  # llama.cpp's own choice; such a repository holds every size
# Anything else is fetched whole: offline, some versions of vLLM refuse a snapshot that lacks a file.
wanted = [name for name in names if name.endswith(".gguf") and quant.lower() in name.lower()] if quant else None
snapshot_download(repo, revision=revision, cache_dir=cache, allow_patterns=wanted)
"""


@dataclass(frozen=True)
class WeightsLocation:
    """Where a model's or a drafter's weights belong."""

    weights: Weights
    server_path: str  # as the server sees it: the path that it was given, or the repository's folder in the hub cache
    host_path: str | None  # the same on the host; None if it is part of the image
    repository: str | None = None
    quant: str | None = None

    def find(self, host: Host, revision: str | None = None) -> disk.WeightFiles | None:
        if self.host_path is None:
            return None
        if not self.repository:
            return host.call(disk.at_path, self.host_path)
        return host.call(disk.in_cache, self.host_path, revision or self.weights.revision)

    def is_whole(self, found: disk.WeightFiles | None) -> bool:
        if found and self.quant:
            return any(self.quant.lower() in name.lower() for name in found["files"])
        return found is not None and (found["complete"] or not self.repository)


def is_offline(env: Mapping[str, str] = os.environ) -> bool:
    return env.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def locations(host: Host, launch: Launch, layout: Layout | None) -> list[WeightsLocation]:
    """Without a layout, the server runs on the host itself."""
    return [_locate(host, launch, layout, weights) for weights in engine_for(launch.engine).weights(launch)]


def _locate(host: Host, launch: Launch, layout: Layout | None, weights: Weights) -> WeightsLocation:
    path, repository, quant = weights.name, None, None
    is_path = path.endswith(".gguf") or (not layout and host.call(machine.existing, [path]))
    if not is_path and (hub_id := _HUB_ID.fullmatch(path)):
        repository, quant = hub_id.groups()
        hub = layout.hub(launch) if layout else own_hub(host, launch)
        path = f"{hub}/models--{repository.replace('/', '--')}"
    if layout:
        return WeightsLocation(weights, path, layout.on_host(path), repository, quant)
    host_path = re.sub(r"^(~|\$HOME|\$\{HOME\})/", f"{host.account['home']}/", path)
    return WeightsLocation(weights, path, host_path, repository, quant)


def own_hub(host: Host, launch: Launch) -> str:
    stated = {"HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"} & set(launch.env)
    return Layout().hub(launch) if stated else host.account["hub"]


def trusted_layout(host: Host, launch: Launch, image_user: str = "") -> Layout:
    """The container as the recipe's own launcher would make it."""
    conventions = conventions_of(launch)
    layout = Layout(env=dict(conventions.env))
    apply_flags(layout, conventions.flags, host)
    if tuned := conventions.tuned_kernels:
        source = in_home(tuned.source, host.account)
        if host.call(machine.holds, source, "*.json"):
            layout.mount(source, tuned.target)
            layout.env |= tuned.env
    apply_flags(layout, launch.docker_flags, host)
    has_own_profile = any(option.startswith("seccomp") for option in layout.options.get("--security-opt", ()))
    if conventions.allows_io_uring and not has_own_profile and (option := seccomp.io_uring_option()):
        layout.add(f"--security-opt={option}")
    add_caches(layout, launch, host.account, image_user)
    if launch.style != "docker":  # a recipe names weights by their path on the host
        for location in locations(host, launch, layout):
            if (
                location.host_path is None
                and location.server_path.startswith("/")
                and host.call(disk.at_path, location.server_path)
            ):
                folder = _folder_holding(PurePosixPath(location.server_path))
                layout.mount(folder, folder, "ro")
    return layout


def _folder_holding(weights: PurePosixPath) -> str:
    """A snapshot is only links into the rest of its cache, and a GGUF file may be one shard of several."""
    cache = next((folder.parent for folder in weights.parents if folder.name.startswith("models--")), None)
    return str(cache or (weights.parent if weights.suffix == ".gguf" else weights))
