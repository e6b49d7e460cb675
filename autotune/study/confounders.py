"""Differences between compared recipes that would pass for the difference that the user is after."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from autotune.engines import engine_for
from autotune.launch import Launch
from autotune.space import Value, spell


def _flag(*spellings: str) -> Callable[[Launch], Value]:
    """Whichever of these flags a launch has; they are one setting under each engine's name for it."""

    def read(launch: Launch) -> Value:
        arguments = engine_for(launch.engine).arguments(launch)
        return next((arguments.get(flag) for flag in spellings if arguments.has(flag)), None)

    return read


_CONFOUNDERS: dict[str, Callable[[Launch], Value]] = {
    "context length": _flag("--max-model-len", "--context-length", "--ctx-size"),
    "memory share": lambda launch: engine_for(launch.engine).memory_share(launch),
    "number of sequences at once": _flag("--max-num-seqs", "--max-running-requests", "--parallel"),
    "chat template": _flag("--chat-template", "--chat-template-file"),
    "template arguments": _flag("--default-chat-template-kwargs", "--chat-template-kwargs"),
    "tool-call parser": _flag("--tool-call-parser"),
    "reasoning parser": _flag("--reasoning-parser"),
}


def confounders(launches: Mapping[str, Launch]) -> Iterator[str]:
    for what, read in _CONFOUNDERS.items():
        values = {label: spell(read(launch)) for label, launch in launches.items()}
        if len(set(values.values())) > 1:
            listed = ", ".join(f"{label}: {value}" for label, value in values.items())
            yield f"Warning: the recipes differ in {what} ({listed}), which can confound the result."
    if len({launch.model for launch in launches.values()}) > 1:
        yield (
            "Warning: the recipes serve different weights. Tokens per second compare only under one tokenizer, and "
            "fidelity shows how far a model is from the first, not which is better."
        )
