"""A container's mounts, user, variables and options, as the recipe's own launcher would set them."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from autotune.hosts.agent.machine import Account
from autotune.recipes.launch import Launch

PRIVATE_CACHE = "/cache/autotune"
_ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
_HOME_CACHES = (".cache/vllm", ".cache/flashinfer", ".triton", ".tilelang")
_RUNTIME_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "SGLANG_CACHE_DIR": "sglang",
    "TORCH_HOME": "torch",
    "TORCH_EXTENSIONS_DIR": "torch_extensions",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUTE_DSL_CACHE_DIR": "cute_dsl",
}


@dataclass(frozen=True)
class Mount:
    source: str  # a path on the host, or the name of a volume
    target: str
    mode: str = "rw"


@dataclass
class Layout:
    """Everything that Docker is told of a container, but for its image and command."""

    options: dict[str, Any] = field(default_factory=dict)  # for the SDK's `containers.create`
    mounts: dict[str, Mount] = field(default_factory=dict)  # by target
    env: dict[str, str] = field(default_factory=dict)  # the launch's own variables go over these
    ulimits: dict[str, tuple[int, int]] = field(default_factory=dict)
    gpus: str | None = "all"
    folders: list[str] = field(default_factory=list)  # to make on the host
    open_folders: list[str] = field(default_factory=list)  # the same, for a user other than the host's
    notes: list[str] = field(default_factory=list)

    @property
    def shares_network(self) -> bool:
        return self.options.get("network_mode") == "host"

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
        inside = PurePosixPath(path)
        return next((self.mounts[str(p)] for p in (inside, *inside.parents) if str(p) in self.mounts), None)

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


def cache_variables(root: str) -> dict[str, str]:
    return {"XDG_CACHE_HOME": root} | {name: f"{root}/{folder}" for name, folder in _RUNTIME_CACHES.items()}


def compile_variables(launch: Launch, env: dict[str, str], home: str, key: str) -> dict[str, str]:
    """torch.compile's caches in a folder for `key`, and a bound on compilers: each takes gigabytes."""
    jobs = {"MAX_JOBS": env.get("MAX_JOBS", "4")}
    if launch.engine == "llama_cpp":
        return jobs
    root = f"{env.get('VLLM_CACHE_ROOT') or f'{home}/.cache/vllm'}/autotune/{key}"
    inductor = env.get("TORCHINDUCTOR_CACHE_DIR")
    split = f"{inductor}/autotune/{key}" if inductor else f"{root}/inductor"
    return jobs | {"VLLM_CACHE_ROOT": root, "TORCHINDUCTOR_CACHE_DIR": split}


def is_root(user: str | None) -> bool:
    return (user or "root").partition(":")[0] in ("root", "0")


def style_defaults(launch: Launch, account: Account) -> Layout:
    """What comes before the recipe's own docker flags."""
    if launch.style == "eugr":
        return Layout(
            options={"privileged": True, "ipc_mode": "host", "network_mode": "host"},
            env={**_ALLOCATOR, "NCCL_IGNORE_CPU_AFFINITY": "1", "VLLM_HOST_IP": "127.0.0.1"},
            ulimits={"nofile": (1048576, 1048576)},
        )
    if launch.style == "docker":
        return Layout(gpus=None)
    layout = Layout(
        options={
            "ipc_mode": "shareable",
            "shm_size": "32g",
            "network_mode": "host",
            "cap_add": ["SYS_PTRACE"],
            "security_opt": ["no-new-privileges"],
        },
        env={**_ALLOCATOR, "HF_HOME": "/cache/huggingface", "HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"},
        ulimits={"memlock": (-1, -1), "stack": (64 << 20, 64 << 20), "nofile": (65535, 65535)},
        gpus="device=0",
    )
    layout.env |= {"CUTE_DSL_ARCH": "sm_121a", **cache_variables("/cache/runtime")}
    if "--user" not in dict(launch.docker_flags):
        layout.options["user"] = f"{account['uid']}:{account['gid']}"
        layout.env["HOME"] = "/tmp"
        for path in ("/etc/passwd", "/etc/group"):
            layout.mount(path, path, "ro")
    return layout


def add_caches(layout: Layout, launch: Launch, account: Account, image_user: str) -> None:
    """The owner's model and kernel caches, wherever the recipe's flags have left room for them."""
    as_root = is_root(layout.options.get("user") or image_user)
    if launch.style == "sparkrun":
        layout.mount_cache(_runtime_cache(launch, account), "/cache/runtime")
        layout.mount_cache(account["hf_home"], "/cache/huggingface")
    elif as_root:
        for folder in _HOME_CACHES:
            layout.mount_cache(f"{account['home']}/{folder}", f"/root/{folder}")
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


def _runtime_cache(launch: Launch, account: Account) -> str:
    """The folder in which sparkrun keeps this model's kernels."""
    model = launch.model or ""
    stem = PurePosixPath(model).name if model.startswith("/") else model.replace("/", "__")
    digest = hashlib.sha256(f"{model}@{launch.revision or ''}".encode()).hexdigest()[:8]
    family, label = (re.sub(r"[^\w.]+", "-", text).strip("-._") for text in (launch.engine.replace("_", "-"), stem))
    return f"{account['home']}/.cache/sparkrun/runtime-cache/{family}/{label[:48]}-{digest}"
