"""What can be known of a model without loading it, from the host's disk or from the hub."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from autotune.errors import InputError
from autotune.hosts.agent import gguf
from autotune.hosts.agent import weights as disk
from autotune.hosts.host import Host
from autotune.launch import Launch
from autotune.launchers.checkpoints import WeightsLocation, is_offline, locations, own_hub, trusted_layout
from autotune.records import ModelFacts

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_HUB_TIMEOUT_S = 4.0  # someone is waiting for a plan, which the facts only refine
_USUAL_QUANT = "Q4_K_M"  # llama.cpp's choice from a repository that holds several
_SHARD = re.compile(r"-\d+-of-\d+(?=\.gguf$)")


def model_facts(host: Host, launch: Launch) -> ModelFacts:
    """From the host's cache or folder, or else briefly from the hub. Empty for a model that is nowhere."""
    candidates = locations(host, launch, None)[:1]
    with suppress(InputError):  # a flag is wrong, which `missing` and `prepare` report
        candidates = locations(host, launch, trusted_layout(host, launch))[:1] + candidates
    if not candidates:
        return ModelFacts()
    on_disk = next(filter(None, (_on_disk(host, location) for location in candidates)), None)
    model = candidates[0]
    # A GGUF repository is fetched in part, so only the hub can list the drafters that lie beside the model.
    if (on_disk and not model.quant) or not model.repository:
        return on_disk or ModelFacts()
    on_hub = hub_facts(model.repository, model.weights.revision, model.quant)
    if not on_hub.files:
        return on_disk or on_hub
    return replace(on_hub, gguf=on_disk.gguf if on_disk else None)


def cached_models(host: Host, launch: Launch) -> dict[str, ModelFacts]:
    """The whole models in the hub cache that this launch's server would see, by their ids. Reads no GGUF header."""
    hub = own_hub(host, launch)
    with suppress(InputError):
        layout = trusted_layout(host, launch)
        hub = layout.on_host(layout.hub(launch)) or hub
    return {name: _facts_of(found, None) for name, found in host.call(disk.whole_cache, hub).items()}


def hub_facts(repository: str, revision: str | None = None, quant: str | None = None) -> ModelFacts:
    """Empty if the hub is off limits, cannot be reached or does not know the model."""
    if is_offline():
        return ModelFacts()
    hub = _hub()
    facts = ModelFacts()
    # Its errors have no common base, and are those of whichever HTTP library this version is built on.
    with suppress(Exception):
        info = hub.model_info(repository, revision=revision, files_metadata=True, timeout=_HUB_TIMEOUT_S)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        facts = ModelFacts(files=tuple(sizes), size_bytes=_size_bytes(sizes, _loaded_files(sizes, quant)))
        if "config.json" in sizes:
            with tempfile.TemporaryDirectory() as cache:  # in the real cache, one file would pass for the model
                file = hub.hf_hub_download(
                    repository, "config.json", revision=revision, cache_dir=cache, etag_timeout=_HUB_TIMEOUT_S
                )
                facts = replace(facts, config=dict(json.loads(Path(file).read_bytes())))
    return facts


def latest_commit(repository: str) -> str | None:
    """Where the hub's `main` stands now; None if it cannot be asked."""
    if not is_offline():
        with suppress(Exception):  # as in `hub_facts`
            return _hub().model_info(repository, timeout=_HUB_TIMEOUT_S).sha
    return None


def _hub() -> HfApi:
    from huggingface_hub import HfApi  # here, since it takes a third of a second to load

    return HfApi(endpoint=os.environ.get("HF_ENDPOINT"))


def _on_disk(host: Host, location: WeightsLocation) -> ModelFacts | None:
    found = location.find(host)
    if not found or not (found["config"] or found["files"]):
        return None
    path = PurePosixPath(found["path"])
    if path.suffix == ".gguf":
        folder = path.parent
        loaded = [name for name in found["sizes"] if _SHARD.sub("", name) == _SHARD.sub("", path.name)]
    else:
        folder = path
        loaded = _loaded_files(found["sizes"], location.quant)
    facts = _facts_of(found, loaded)
    if loaded and loaded[0].endswith(".gguf"):  # the first shard holds the header
        return replace(facts, gguf=host.call(gguf.header, str(folder / loaded[0])))
    return facts


def _facts_of(found: disk.WeightFiles, loaded: list[str] | None) -> ModelFacts:
    if loaded is None:
        loaded = _loaded_files(found["sizes"], None)
    return ModelFacts(found["config"], tuple(found["files"]), size_bytes=_size_bytes(found["sizes"], loaded))


def _loaded_files(sizes: Mapping[str, int], quant: str | None) -> list[str]:
    """Those that a server loads. A repository may hold the same weights in several formats and sizes."""
    for suffix in (".gguf",) if quant else disk.SUFFIXES:
        names = sorted(name for name in sizes if name.endswith(suffix))
        if not names:
            continue
        if suffix != ".gguf":
            return [name for name in names if "/" not in name] or names
        models = [name for name in names if "mmproj" not in name.lower()]
        chosen = [name for name in models if (quant or _USUAL_QUANT).lower() in name.lower()]
        if not chosen and not quant:
            chosen = models
        first = _SHARD.sub("", max(chosen, key=sizes.__getitem__, default=""))  # a smaller one is a drafter
        return [name for name in chosen if _SHARD.sub("", name) == first]
    return []


def _size_bytes(sizes: Mapping[str, int], names: list[str]) -> int | None:
    return sum(sizes[name] for name in names) or None
