"""What `--untrusted` refuses, and the layout that it puts in place of the recipe's."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import PurePosixPath

from autotune.hosts.agent import machine
from autotune.hosts.agent import weights as disk
from autotune.hosts.context import HostContext
from autotune.hosts.host import Host
from autotune.launch import Copy, Launch
from autotune.launchers.checkpoints import WeightsLocation, locations, trusted_layout
from autotune.launchers.docker.layout import Layout
from autotune.recipes.docker_options import OPTIONS, use_of
from autotune.records import LaunchOptions

_NOBODY = 65534
_KEPT = [flag for flag in OPTIONS if use_of(flag) == "untrusted"]
_MOUNTING = ("--volume", "--mount")
_CREDENTIAL = re.compile(r"(^|/)(token|stored_tokens)$")


def refusals(launch: Launch, options: LaunchOptions) -> list[str]:
    found = []
    if options.launcher != "docker":
        found.append(
            f"--untrusted cannot confine a server under the {options.launcher} launcher. Use --launcher docker."
        )
    if launch.post_commands:
        found.append("--untrusted refuses the recipe's post_commands, which would run on the host. Take them out.")
    for step in launch.pre_exec:
        if isinstance(step, Copy):
            found.append(
                f"--untrusted refuses the pre_exec step that copies {step.source} from the host. Make it a mod."
            )
    return found


def private_cache(host: Host, study_uid: str) -> str:
    """Return the folder on the host in which a study's untrusted trials keep their compiled kernels."""
    return f"{host.account['home']}/.cache/autotune/compile/untrusted-{study_uid}"


def confined_layout(context: HostContext, launch: Launch) -> Layout:
    """Built from nothing: only the weights and a few harmless options are taken over from the recipe."""
    host, account = context.host, context.host.account
    flags = tuple(flag for flag in launch.docker_flags if flag[0] in (*_KEPT, *_MOUNTING))
    asked = trusted_layout(host, replace(launch, docker_flags=flags))
    layout = Layout(
        env=asked.env | {"HOME": "/tmp", "USER": "server", "HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"},
        gpus=asked.gpus and "all",
    )
    layout.add(f"--user={account['uid'] or _NOBODY}:{account['gid'] or _NOBODY}", "--cap-drop=ALL", "--ipc=private")
    layout.add("--security-opt=no-new-privileges", "--shm-size=32g", "--pids-limit=8192")
    layout.options |= {flag: asked.options[flag] for flag in _KEPT if flag in asked.options}
    # Kernels that this image compiles must never be loaded by another, so its caches are the study's own.
    layout.mount_private_caches(private_cache(host, context.study_uid))
    layout.env |= {"HF_HOME": "/tmp/huggingface", "HF_HUB_CACHE": asked.hub(launch)}
    layout.env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    for location in locations(host, launch, asked):
        _mount_weights(layout, context, location)
    left = [flag for flag, _ in launch.docker_flags if flag not in _MOUNTING and use_of(flag) in ("trial", None)]
    left += ["every mount but the weights"] if launch.mounts else []
    if left:
        layout.notes.append(f"--untrusted leaves out: {', '.join(dict.fromkeys(left))}.")
    return layout


def _mount_weights(layout: Layout, context: HostContext, location: WeightsLocation) -> None:
    """A recipe can call any folder its model, so only what is plainly a checkpoint is mounted."""
    if not location.host_path:
        return
    target, source = PurePosixPath(location.server_path), PurePosixPath(location.host_path)
    if source.suffix == ".gguf" and "snapshots" not in source.parts:
        if found := context.host.call(disk.at_path, str(source)):
            stem = re.sub(r"-\d+-of-\d+$", "", source.stem)
            for name in (name for name in found["files"] if name.startswith(stem) and name.endswith(".gguf")):
                layout.mount(str(source.with_name(name)), str(target.with_name(name)), "ro")
        return
    # A snapshot's files are links into its repository's folder, and from there into the cache's shared blobs.
    sources, targets = (source, *source.parents), (target, *target.parents)
    depth = next((depth for depth, folder in enumerate(sources) if folder.name.startswith("models--")), None)
    if depth is not None and depth < len(target.parts) - 1:
        source, target = sources[depth], targets[depth]
        if context.host.call(machine.existing, [f"{source}/snapshots"]):
            layout.mount(str(source), str(target), "ro")
            for shared in context.host.call(machine.existing, [str(source.with_name("blobs"))]):
                layout.mount(shared, str(target.with_name("blobs")), "ro")
    elif _is_checkpoint(context.host.call(disk.at_path, str(source))):
        layout.mount(str(source), str(target), "ro")


def _is_checkpoint(found: disk.WeightFiles | None) -> bool:
    if not found or any(map(_CREDENTIAL.search, found["files"])):
        return False
    return bool({"model_type", "architectures"} & set(found["config"] or ())) or "params.json" in found["files"]
