"""Where a launch's weights lie on the host, and what can be known of them without loading them."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import httpx

from autotune.engines import Weights, engine_for
from autotune.errors import InputError
from autotune.hosts.agent import machine
from autotune.hosts.agent import weights as disk
from autotune.hosts.host import Host
from autotune.launchers.docker.flags import apply_flags
from autotune.launchers.docker.layout import Layout, add_caches, style_defaults
from autotune.recipes.launch import Launch
from autotune.records import ModelFacts

_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")
_HUB_TIMEOUT_S = 4.0
# Run wherever huggingface_hub is, with the repository, revision, quantisation and cache as arguments.
FETCH_SCRIPT = """
import sys
from huggingface_hub import list_repo_files, snapshot_download
repo, revision, quant, cache = (word or None for word in sys.argv[1:])
names = list_repo_files(repo, revision=revision)
kinds = {name.rpartition(".")[2] for name in names}
if not quant and "gguf" in kinds and "safetensors" not in kinds:
    quant = "Q4_K_M"  # llama.cpp's own choice; such a repository holds every size
if quant:
    names = [name for name in names if name.endswith(".gguf") and quant.lower() in name.lower()]
elif "safetensors" in kinds:
    names = [name for name in names if not name.endswith((".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"))]
    names = [name for name in names if not name.startswith(("original/", "metal/"))]
snapshot_download(repo, revision=revision, cache_dir=cache, allow_patterns=names)
"""


@dataclass(frozen=True)
class Place:
    """Where some weights belong."""

    weights: Weights
    inside: str  # as the server sees it: the path that it was given, or the repository's folder in the hub cache
    outside: str | None  # the same on the host; None if it is part of the image
    repository: str | None = None
    quant: str | None = None

    def find(self, host: Host, revision: str | None = None) -> disk.Checkpoint | None:
        if self.outside is None:
            return None
        if not self.repository:
            return host.call(disk.at_path, self.outside)
        return host.call(disk.in_cache, self.outside, revision or self.weights.revision)

    def is_whole(self, found: disk.Checkpoint | None) -> bool:
        if found and self.quant:
            return any(self.quant.lower() in name.lower() for name in found["files"])
        return found is not None and (found["complete"] or not self.repository)


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def places(host: Host, launch: Launch, layout: Layout | None) -> list[Place]:
    """Without a layout, the server runs on the host itself."""
    found = []
    for weights in engine_for(launch.engine).weights(launch):
        name = weights.name
        is_path = name.endswith(".gguf") or (not layout and host.call(machine.existing, [name]))
        hub_id = None if is_path else _HUB_ID.fullmatch(name)
        if hub_id:
            name = f"{layout.hub(launch) if layout else _own_hub(host, launch)}/models--{hub_id[1].replace('/', '--')}"
        outside = (
            layout.on_host(name) if layout else re.sub(r"^(~|\$HOME|\$\{HOME\})/", f"{host.account['home']}/", name)
        )
        found.append(Place(weights, name, outside, *(hub_id.groups() if hub_id else ())))
    return found


def _own_hub(host: Host, launch: Launch) -> str:
    stated = {"HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"} & set(launch.env)
    return Layout().hub(launch) if stated else host.account["hub"]


def trusted_layout(host: Host, launch: Launch, image_user: str = "") -> Layout:
    layout = style_defaults(launch, host.account)
    apply_flags(layout, launch, host)
    add_caches(layout, launch, host.account, image_user)
    if launch.style != "docker":  # a recipe names weights by their path on the host
        for place in places(host, launch, layout):
            if place.outside is None and place.inside.startswith("/") and host.call(disk.at_path, place.inside):
                folder = _folder_holding(PurePosixPath(place.inside))
                layout.mount(folder, folder, "ro")
    return layout


def _folder_holding(weights: PurePosixPath) -> str:
    """A snapshot is only links into the rest of its cache, and a GGUF file may be one shard of several."""
    cache = next((folder.parent for folder in weights.parents if folder.name.startswith("models--")), None)
    return str(cache or (weights.parent if weights.suffix == ".gguf" else weights))


def model_facts(host: Host, launch: Launch) -> ModelFacts:
    """From the host's cache or folder, or else briefly from the hub. Empty for a model that is nowhere."""
    candidates = places(host, launch, None)[:1]
    with suppress(InputError):  # a flag is wrong, which `missing` and `prepare` report
        candidates = places(host, launch, trusted_layout(host, launch))[:1] + candidates
    for place in candidates:
        if (found := place.find(host)) and (found["config"] or found["files"]) and not place.quant:
            return ModelFacts(found["config"], tuple(found["files"]))
    if candidates and (repository := candidates[0].repository) and not is_offline():
        facts = _from_hub(repository, candidates[0].weights.revision or "main")
        if facts.files or facts.config:
            return facts
    cached = next(filter(None, (place.find(host) for place in candidates)), None)
    return ModelFacts(cached["config"], tuple(cached["files"])) if cached else ModelFacts()


def _from_hub(repository: str, revision: str) -> ModelFacts:
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    token = os.environ.get("HF_TOKEN")
    pages: list[dict[str, Any]] = [{}, {}]
    paths = (f"{repository}/resolve/{revision}/config.json", f"api/models/{repository}/revision/{revision}")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with httpx.Client(timeout=_HUB_TIMEOUT_S, follow_redirects=True, headers=headers) as client:
            for index, path in enumerate(paths):
                if (reply := client.get(f"{endpoint}/{path}")).is_success and isinstance(page := reply.json(), dict):
                    pages[index] = page
    except (httpx.HTTPError, httpx.InvalidURL, ValueError):
        pass  # the facts only refine the default space
    return ModelFacts(pages[0] or None, tuple(file["rfilename"] for file in pages[1].get("siblings", ())))
