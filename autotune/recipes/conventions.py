"""What eugr's launcher and sparkrun give a container beyond its recipe. Trials and exports both read this table."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from autotune.launch import Launch, Mount

OWN_USER = "$(id -u):$(id -g)"  # as the value of --user: whoever runs the launcher
HF_HOME = "~/.cache/huggingface"
# Where an image that runs as root keeps its compiled kernels, and where they stay on the host.
HOME_CACHES = {f"/root/{name}": f"~/{name}" for name in (".cache/vllm", ".cache/flashinfer", ".triton", ".tilelang")}
_SGLANG_CACHE = {"/root/.cache/sglang": "~/.cache/sglang"}  # from 1.0 on, it gathers every compiler's cache here

_ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
_CACHE_FOLDERS = {
    "VLLM_CACHE_ROOT": "vllm",
    "SGLANG_CACHE_DIR": "sglang",
    "SGLANG_JIT_CACHE_DIR": "sglang/jit",
    "TORCH_HOME": "torch",
    "TORCH_EXTENSIONS_DIR": "torch_extensions",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_CACHE_DIR": "flashinfer",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUTE_DSL_CACHE_DIR": "cute_dsl",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash_attn_cute_dsl",
    "TVM_FFI_CACHE_DIR": "tvm_ffi",
}


@dataclass(frozen=True)
class TunedKernels:
    """What `sparkrun tune` leaves on a host. It is given only if it is there: an empty folder hides SGLang's own."""

    source: str
    target: str
    env: Mapping[str, str]


_TUNED_KERNELS = {
    "vllm": TunedKernels("~/.cache/sparkrun/tuning/vllm", "/tuning/vllm", {"VLLM_TUNED_CONFIG_FOLDER": "/tuning/vllm"}),
    "sglang": TunedKernels(
        "~/.cache/sparkrun/tuning/sglang", "/tuning/sglang/configs", {"SGLANG_MOE_CONFIG_DIR": "/tuning/sglang"}
    ),
}


@dataclass(frozen=True)
class Conventions:
    """One launcher's defaults. The recipe's own flags and variables go over them."""

    flags: tuple[tuple[str, str | None], ...] = ()  # of `docker run`, by long name
    env: Mapping[str, str] = field(default_factory=dict)
    kernel_caches: Mapping[str, str] = field(default_factory=dict)  # folder in the container -> on the host
    hf_home: str = "/root/.cache/huggingface"  # where the host's HF_HOME is mounted
    tuned_kernels: TunedKernels | None = None
    allows_io_uring: bool = False  # by a seccomp profile that sparkrun ships; Docker's own forbids it


def conventions_of(launch: Launch) -> Conventions:
    caches = {**HOME_CACHES, **(_SGLANG_CACHE if launch.engine == "sglang" else {})}
    if launch.style == "eugr":
        return _eugr(caches)
    if launch.style == "sparkrun":
        return _sparkrun(launch)
    return Conventions(kernel_caches=caches)  # so that no trial of a pasted command compiles from nothing


def as_sparkrun_recipe(launch: Launch) -> Launch:
    """Return a container that sparkrun made without what sparkrun gave it, and would refuse from a recipe."""
    bare = replace(launch, style="sparkrun", docker_flags=())
    own = _sparkrun(bare)
    targets = {"/etc/passwd", "/etc/group", own.hf_home, *own.kernel_caches}
    targets |= {own.tuned_kernels.target} if own.tuned_kernels else set()
    is_own_user = any(mount.target == "/etc/passwd" for mount in launch.mounts)  # or else it was run --rootful
    flags = [
        (flag, value)
        for flag, value in launch.docker_flags
        if not (flag == "--volume" and Mount.of(flag, value or "").target in targets)
        and not (flag == "--user" and is_own_user)
    ]
    env = {name: value for name, value in launch.env.items() if own.env.get(name) != value}
    return replace(bare if is_own_user else launch, docker_flags=tuple(flags), env=env)


def cache_variables(root: str) -> dict[str, str]:
    """The variables that put every compiler's cache under `root`."""
    return {"XDG_CACHE_HOME": root} | {name: f"{root}/{folder}" for name, folder in _CACHE_FOLDERS.items()}


def _eugr(caches: Mapping[str, str]) -> Conventions:
    flags = (
        ("--gpus", "all"),
        ("--network", "host"),
        ("--privileged", None),
        ("--ipc", "host"),
        ("--ulimit", "nofile=1048576:1048576"),
    )
    env = {**_ALLOCATOR, "NCCL_IGNORE_CPU_AFFINITY": "1", "VLLM_HOST_IP": "127.0.0.1"}
    return Conventions(flags, env, caches)


def _sparkrun(launch: Launch) -> Conventions:
    runtime_cache, hf_home = "/cache/runtime", "/cache/huggingface"
    flags = [
        ("--gpus", "device=0"),
        ("--network", "host"),
        ("--ipc", "shareable"),
        ("--shm-size", "32gb"),
        ("--cap-add", "SYS_PTRACE"),
        ("--security-opt", "no-new-privileges"),
        ("--ulimit", "memlock=-1:-1"),
        ("--ulimit", "stack=67108864:67108864"),
        ("--ulimit", "nofile=65535:65535"),
    ]
    env = {
        **_ALLOCATOR,
        "HF_HOME": hf_home,
        "HF_HUB_OFFLINE": "1",
        "TRANSFORMERS_OFFLINE": "1",
        "CUTE_DSL_ARCH": "sm_121a",
        **cache_variables(runtime_cache),
    }
    if "--user" not in dict(launch.docker_flags):
        flags += [
            ("--user", OWN_USER),
            ("--volume", "/etc/passwd:/etc/passwd:ro"),
            ("--volume", "/etc/group:/etc/group:ro"),
        ]
        env["HOME"] = "/tmp"
    caches = {runtime_cache: _sparkrun_cache(launch)}
    return Conventions(tuple(flags), env, caches, hf_home, _TUNED_KERNELS.get(launch.engine), allows_io_uring=True)


def _sparkrun_cache(launch: Launch) -> str:
    """The folder in which sparkrun keeps this model's kernels."""
    model = launch.model or ""
    stem = PurePosixPath(model).name if model.startswith("/") else model.replace("/", "__")
    digest = hashlib.sha256(f"{model}@{launch.revision or ''}".encode()).hexdigest()[:8]
    family = _slug(launch.engine.replace("_", "-"))
    return f"~/.cache/sparkrun/runtime-cache/{family}/{_slug(stem)[:48]}-{digest}"


def _slug(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text).strip("-._")
