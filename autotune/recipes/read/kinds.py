"""Tell which form a file has, by its text alone."""

from __future__ import annotations

import re

from autotune.errors import InputError
from autotune.files import load_yaml
from autotune.recipes.programs import engine_of_flags, engine_of_image
from autotune.recipes.read.generated import RUNTIMES, default_names
from autotune.recipes.script.starts import DOCKER_RUN, may_start, mentions_server

RECIPE_KEY = re.compile(r"""(?m)^["']?(command|model|include|recipe_version|container|services)["']?[ \t]*:""")
_ONLY_IN_RECIPES = {
    "command", "cmd", "container", "image", "include", "recipe_version", "runtime", "defaults", "env", "mods", "name",
    "executor_config", "recipe",
}  # fmt: skip
_SECTION = re.compile(r"\s*\[[^\]\n]+\]\s*([#;].*)?")


def holds_a_server(shell: str) -> bool:
    """Whether shell text names a server, or runs an image that looks like one's."""
    words = re.sub(r"(?m)^\s*#.*", "", shell).replace('"', " ").replace("'", " ").split()
    has_flags = engine_of_flags(words, or_likely=True) or any(map(engine_of_image, words))
    return "--help" not in words and (mentions_server(words) or bool(DOCKER_RUN.search(shell) and has_flags))


def kind_of(text: str, origin: str = "") -> str:
    """The name of a form, or "recipe" for whatever has no other: the recipe's reader says what is wrong with it."""
    lines = [line for line in text.split("\n") if line.strip() and not line.lstrip().startswith(("#", ";"))]
    if re.match(r"#!.*sh\b", text):
        return "script"
    if sectioned := _with_sections(lines):
        return sectioned
    try:
        data = load_yaml(text, origin)
    except InputError:
        data = None
    if isinstance(data, dict) and (keyed := _with_keys(data)):
        return keyed
    if RECIPE_KEY.search(text) or re.search(r"(?m)^(models|macros):", text):
        return "recipe"
    commands = (line.split() for line in "\n".join(lines).replace("\\\n", " ").split("\n"))
    is_shell = DOCKER_RUN.search(text) or any(may_start(words) or mentions_server(words) for words in commands)
    return "script" if is_shell or origin.endswith(".sh") else "recipe"


def _with_sections(lines: list[str]) -> str | None:
    first = next((line for line in lines if not re.match(r"\s*version\s*=", line)), "")
    if not _SECTION.fullmatch(first) or not any(re.match(r"\s*[\w.-]+\s*=", line) for line in lines):
        return None
    return "systemd" if any(line.strip() in ("[Unit]", "[Service]") for line in lines) else "preset"


def _with_keys(data: dict[object, object]) -> str | None:
    keys = set(map(str, data))
    if not keys & {"command", "model"}:
        if "services" in keys or (isinstance(data.get("include"), list)):
            return "compose"
        if isinstance(data.get("models"), dict):
            return "llama-swap"
    if keys & _ONLY_IN_RECIPES:
        return "recipe" if keys & {"command", "model", "include", "recipe"} else None
    flags = default_names(RUNTIMES["vllm"]) - {"model_revision", "tensor_parallel"}
    is_config = engine_of_flags([f"--{key}" for key in keys]) or any(key.replace("-", "_") in flags for key in keys)
    if is_config or ("model" in keys and any(re.fullmatch(r"[a-z]+(-[a-z]+)+", key) for key in keys)):
        return "config"
    return "recipe" if "model" in keys else None
