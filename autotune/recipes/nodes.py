"""How many Sparks a command needs, and the same command for one. A Spark has one GPU."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from autotune.launch import Launch
from autotune.recipes.read.server import flag_name, flag_value

# Each default of a recipe, with the flags that carry it. Their product is the number of GPUs.
PARALLEL = {
    "tensor_parallel": ("-tp", "--tp", "--tp-size", "--tensor-parallel-size"),
    "pipeline_parallel": ("-pp", "--pp", "--pp-size", "--pipeline-parallel-size"),
    "data_parallel": ("-dp", "--dp", "--dp-size", "--data-parallel-size"),
}
# These divide the same GPUs again.
_SUBDIVISIONS = ("--ep", "--ep-size", "--expert-parallel-size", "-dcp", "--decode-context-parallel-size")
_BACKEND = "--distributed-executor-backend"
# What a launcher gives each node for itself: its place in the cluster, and its own address and interfaces.
_RANK = "--node-rank"
_PLACE = ("--nnodes", _RANK, "--master-addr", "--master-port", "--dist-init-addr", "--nccl-init-addr")
_OWN_ADDRESS = re.compile(r"(VLLM_HOST|SGLANG_HOST|HOST|NODE)_IP|RAY_(OVERRIDE_)?NODE_IP_ADDRESS|RAY_ADDRESS")
_OWN_INTERFACE = re.compile(r"\w+_SOCKET_IFNAME|MN_IF_NAME|UCX_NET_DEVICES|NCCL_IB_(HCA|GID_INDEX)|\w+_if_include")


def count(value: object) -> int:
    text = str(value)
    return max(int(text), 1) if text.isdecimal() and len(text) < 6 else 1


def gpus(argv: Sequence[str]) -> int:
    tensor, pipeline, data = (count(flag_value(argv, flags)) for flags in PARALLEL.values())
    return math.prod((tensor, pipeline, 1 if "--enable-dp-attention" in argv else data))


def sizes(argv: Sequence[str]) -> dict[str, int]:
    """Return the defaults of a recipe that tell sparkrun how one model is split."""
    return {key: count(flag_value(argv, PARALLEL[key])) for key in ("tensor_parallel", "pipeline_parallel")}


def settle(launch: Launch, *, cluster: bool, stated_gpus: int = 1) -> Launch:
    """`launch` with its node count, made to run on one node unless it needs more or `cluster` allows more."""
    needed = max(gpus(launch.argv), stated_gpus)
    fewest = max(launch.nodes, count(flag_value(launch.argv, ("--nnodes",))))
    if cluster or fewest > 1:
        return replace(launch, nodes=max(fewest, needed))
    argv, notes = launch.argv, launch.notes
    if needed > 1:
        argv = _sizes_of_one(argv)
        notes += (
            f"The recipe defaults to {needed} nodes. It runs on one here, with each parallel size set to 1. "
            "A study keeps them all with `--launcher sparkrun`, and a --host for each or a default cluster.",
        )
    # eugr's --solo always drops the backend; sparkrun leaves it to a recipe that was written for one node.
    if flag_value(argv, (_BACKEND,)) == "ray" and (needed > 1 or launch.style == "eugr"):
        argv = _without(argv, (_BACKEND,))
        notes += (f"{_BACKEND} ray is left out, since one node needs no Ray.",)
    return replace(launch, argv=argv, notes=notes)


def spanned(argv: Sequence[str], *, has_ray: bool) -> int:
    """Return the number of nodes on which a running server is. With Ray its own flags only count the GPUs."""
    return count(flag_value(argv, ("--nnodes",))) if flag_value(argv, ("--nnodes",)) or not has_ray else gpus(argv)


def for_any_node(launch: Launch, *, is_one_nodes: bool = False) -> Launch:
    """Return `launch` without what differs between nodes. Interfaces stay in a recipe that was written for all."""
    is_one_nodes = is_one_nodes or flag_value(launch.argv, (_RANK,)) is not None
    env = {
        name: value
        for name, value in launch.env.items()
        if not _OWN_ADDRESS.fullmatch(name) and not (is_one_nodes and _OWN_INTERFACE.fullmatch(name))
    }
    return replace(launch, argv=_without([word for word in launch.argv if word != "--headless"], _PLACE), env=env)


def _sizes_of_one(argv: Sequence[str]) -> tuple[str, ...]:
    flags = {*_SUBDIVISIONS, *(flag for spellings in PARALLEL.values() for flag in spellings)}
    words = list(argv)
    for at, word in enumerate(argv):
        if flag_name(word) in flags and "=" in word:
            words[at] = word.partition("=")[0] + "=1"
        elif at and flag_name(argv[at - 1]) in flags and "=" not in argv[at - 1]:
            words[at] = "1"
    return tuple(words)


def _without(argv: Sequence[str], flags: Sequence[str]) -> tuple[str, ...]:
    """Return `argv` without these flags, each of which has one value."""
    return tuple(
        word
        for previous, word in zip(("", *argv), argv, strict=False)
        if flag_name(word) not in flags and previous.replace("_", "-") not in flags
    )
