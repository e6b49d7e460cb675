"""The keys of a Compose service that give no option of `docker run`, so that the user can be told of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from autotune.recipes.docker_options import OPTIONS
from autotune.recipes.read.document import listed

# A dotted path stands for everything under it, and PATH=VALUE for that value alone. Lists add nothing to a path.
# These are read by code of their own, in compose.py and compose_options.py.
_READ = """
    image entrypoint command environment extends env_file.path env_file.required ulimits network_mode=host
    volumes.type=bind volumes.type=volume volumes.type=tmpfs volumes.source volumes.target volumes.read_only
    volumes.bind.propagation volumes.bind.selinux volumes.volume.nocopy
"""
_OF_A_GPU_REQUEST = """
    count device_ids driver=nvidia driver=cdi capabilities=gpu capabilities=compute capabilities=utility
"""
# These concern the image's origin, the terminal or a swarm, or ask for what Docker does anyway.
_IRRELEVANT = """
    build develop profiles pull_policy pull_refresh_after attach stdin_open tty expose
    deploy.mode deploy.endpoint_mode deploy.labels deploy.placement deploy.rollback_config deploy.update_config
    deploy.replicas=1 scale=1 network_mode=bridge volumes.consistency volumes.bind.create_host_path
"""
_KNOWN = {
    *(key for row in OPTIONS.values() for key in row.compose),
    *(f"{at}.{key}" for at in ("gpus", "deploy.resources.reservations.devices") for key in _OF_A_GPU_REQUEST.split()),
    *_READ.split(),
    *_IRRELEVANT.split(),
}
_WITH_A_SHORT_FORM = ("env_file", "volumes", "gpus")


def names_a_service(key: str, value: object) -> bool:
    """Return whether the value refers to another service, whose container only Compose can find."""
    if key == "volumes_from":
        return not str(value).startswith("container:")
    return key in ("ipc", "pid") and str(value).startswith("service:")


def keys_left_out(mapping: Mapping[str, Any], parent: str = "") -> Iterator[str]:
    """Yield the dotted path of each key that is neither read nor irrelevant, whether or not Compose knows it."""
    for key, value in mapping.items():
        path = f"{parent}{key}"
        # `docker compose config` writes out the network that every service has.
        if str(key).startswith("x-") or (path, value) == ("networks", {"default": None}):
            continue
        for item in filter(None, listed(value)):
            if path in _KNOWN or f"{path}={item}" in _KNOWN:
                yield from [path] if names_a_service(path, item) else []
            elif isinstance(item, dict) and any(known.startswith(f"{path}.") for known in _KNOWN):
                yield from keys_left_out(item, f"{path}.")
            elif path not in _WITH_A_SHORT_FORM:
                yield path
