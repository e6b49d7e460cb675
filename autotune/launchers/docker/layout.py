"""A container's mounts, user, variables and options, as the recipe's own launcher would set them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from autotune.hosts.agent.machine import Account
from autotune.launch import Launch, Mount
from autotune.recipes.conventions import cache_variables, conventions_of
from autotune.recipes.docker_options import set_option

PRIVATE_CACHE = "/cache/autotune"


@dataclass
class Layout:
    """Everything that Docker is told of a container, but for its image and command."""

    options: dict[str, Any] = field(default_factory=dict)  # by flag, each in the form that the engine takes
    mounts: dict[str, Mount] = field(default_factory=dict)  # by target
    volumes: dict[str, tuple[str | None, dict[str, str]]] = field(default_factory=dict)  # name -> driver, its options
    env: dict[str, str] = field(default_factory=dict)  # the launch's own variables go over these
    gpus: str | None = None
    folders: list[str] = field(default_factory=list)  # to make on the host
    open_folders: list[str] = field(default_factory=list)  # the same, for a user other than the host's
    notes: list[str] = field(default_factory=list)

    @property
    def shares_network(self) -> bool:
        return self.options.get("--network") == "host"

    def add(self, *options: str) -> Layout:
        """Add options that are written as `--flag` or `--flag=value`, with nothing left to expand."""
        for option in options:
            set_option(self.options, *option.split("=", 1))
        return self

    def mount(self, source: str, target: str, mode: str = "rw") -> None:
        target = str(PurePosixPath(target))
        self.mounts[target] = Mount(source, target, mode)

    def mount_cache(self, source: str, target: str) -> None:
        """Unless the recipe has put something there."""
        if not self.covering(target):
            self.mount(source, target)
            self.folders.append(source)

    def mount_private_caches(self, source: str) -> None:
        self.mount(source, PRIVATE_CACHE)
        self.open_folders.append(source)
        self.env |= cache_variables(PRIVATE_CACHE)

    def covering(self, path: str) -> Mount | None:
        """The innermost mount that holds a path of the container."""
        for folder in (PurePosixPath(path), *PurePosixPath(path).parents):
            if str(folder) in self.mounts:
                return self.mounts[str(folder)]
        return None

    def on_host(self, path: str) -> str | None:
        """Where a path of the container lies on the host, if it does."""
        mount = self.covering(path)
        if not mount or not mount.source.startswith("/") or ".." in PurePosixPath(path).parts:
            return None
        return str(mount.source / PurePosixPath(path).relative_to(mount.target))

    def hub(self, launch: Launch) -> str:
        """The hub cache, as the server sees it."""
        env = {**self.env, **launch.env}
        home = env.get("HF_HOME") or f"{env.get('HOME', '/root')}/.cache/huggingface"
        return env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"


def is_root(user: str | None) -> bool:
    return (user or "root").partition(":")[0] in ("root", "0")


def in_home(path: str, account: Account) -> str:
    return f"{account['home']}/{path.removeprefix('~/')}"


def add_caches(layout: Layout, launch: Launch, account: Account, image_user: str) -> None:
    """The owner's model and kernel caches, wherever the recipe's flags have left room for them."""
    conventions = conventions_of(launch)
    # Kernel caches under /root are of no use to another user.
    if launch.style == "sparkrun" or is_root(layout.options.get("--user") or image_user):
        for target, source in conventions.kernel_caches.items():
            layout.mount_cache(in_home(source, account), target)
        if "HF_HOME" in conventions.env:
            layout.mount_cache(account["hf_home"], conventions.hf_home)
    else:
        layout.mount_private_caches(f"{account['home']}/.cache/autotune/compile/shared")
        layout.env["HF_HOME"] = (
            "/root/.cache/huggingface" if layout.covering(layout.hub(launch)) else "/cache/huggingface"
        )
    hub = PurePosixPath(layout.hub(launch))
    if hub.is_absolute() and not layout.covering(str(hub)):
        # A pasted command that mounted no cache is given the weights, and not the token that lies beside them.
        if launch.style == "docker" or hub.name != "hub":
            layout.mount_cache(account["hub"], str(hub))
        else:
            layout.mount_cache(account["hf_home"], str(hub.parent))
    if layout.on_host(str(hub)) == f"{account['hf_home']}/hub" != account["hub"]:
        layout.mount(account["hub"], str(hub))
