"""What a launch's server is handed: its environment, its script and its hooks."""

from __future__ import annotations

import re
import secrets as randomness
import shlex
from collections.abc import Mapping
from dataclasses import replace

from autotune.hosts.agent import machine
from autotune.hosts.context import HostContext
from autotune.launch import Launch
from autotune.secrets import REFERENCE, SHORTEST_SECRET, TOKEN_SHAPE, hide_password, is_secret_name

SERVER_EXIT = re.compile(r"^\[autotune\] the server exited with status (\d+)$", re.MULTILINE)
_REPORT_EXIT = '"$@"; s=$?; printf "\\n[autotune] the server exited with status %s\\n" $s >&9; exit $s'
_SERVER_KEYS = ("VLLM_API_KEY", "LLAMA_API_KEY")
_STAND_IN = f"sk-{randomness.token_hex(16)}"  # the API key of an untrusted server


def reveal(context: HostContext, text: str) -> str:
    """`text` with the user's values for its `${NAME}`s. As in a shell, a secret that is not set is empty."""
    if context.options.untrusted:
        return REFERENCE.sub(_STAND_IN, text)
    return REFERENCE.sub(lambda m: context.secrets.get(m[1]) or ("" if is_secret_name(m[1]) else m[0]), text)


def environment(context: HostContext, launch: Launch) -> dict[str, str]:
    """The launch's variables, and the secrets that its script and hooks expand, which so stay off command lines."""
    stated = {name: f"${{{name}}}" for name in launch.secrets} | dict(launch.env)
    if context.options.untrusted:
        used = set(REFERENCE.findall(" ".join(launch.argv)))
        safe = {name: text for name, text in stated.items() if not _is_credential(name, text)}
        return safe | {name: _STAND_IN for name in stated if name in used or name in _SERVER_KEYS}
    revealed = {name: reveal(context, text) for name, text in stated.items()}
    return {name: value for name, value in revealed.items() if value or not stated[name]}


def hidden_values(context: HostContext, env: Mapping[str, str]) -> dict[str, str]:
    """The secrets that a server with `env` could print, the host's own too, each with what stands for it."""
    names = filter(is_secret_name, context.host.call(machine.variable_names))
    held = [*env.items(), *((name, context.host.call(machine.variable, name) or "") for name in names)]
    return {value: f"${{{name}}}" for name, value in held if is_secret_name(name) and len(value) >= SHORTEST_SECRET}


def _is_credential(name: str, text: str) -> bool:
    return bool(
        is_secret_name(name) or REFERENCE.search(text) or TOKEN_SHAPE.search(text) or hide_password(text) != text
    )


def script(launch: Launch, wrapper: tuple[str, ...] = ()) -> str:
    """The launch's script, with the words of `wrapper` before the server's."""
    if not launch.shell_after.strip():
        return replace(launch, argv=(*wrapper, *launch.argv)).script()
    # More shell follows the server, as in `& sleep infinity`, so the shell's end is not the server's.
    watched = replace(launch, argv=("bash", "-c", _REPORT_EXIT, "server", *wrapper, *launch.argv))
    return f"exec 9>&2\n{watched.script()}\nwait"


def is_plain(launch: Launch) -> bool:
    """Whether the words can be run without a shell, once their secrets are filled in."""
    live = [word for word in launch.argv if word in launch.shell_words]
    only_secrets = all(REFERENCE.search(word) and "$" not in REFERENCE.sub("", word) for word in live)
    return only_secrets and launch.shell_before.strip() in ("", "exec") and not launch.shell_after.strip()


def aimed_at(hook: str, own_port: int, port: int) -> str:
    """`hook` with the trial's address in place of the recipe's, where the owner's own server may be listening."""
    values = {"base_url": f"http://127.0.0.1:{port}/v1", "head_host": "127.0.0.1", "head_ip": "127.0.0.1", "port": port}
    for name, value in values.items():
        hook = re.sub(rf"(?<!\$)\{{{name}\}}", str(value), hook)
    return re.sub(rf"\b(localhost|127\.0\.0\.1|0\.0\.0\.0):{own_port}\b", f"127.0.0.1:{port}", hook)


def mod_script(folder: str) -> str:
    return f'export WORKSPACE_DIR="$PWD" && cd {shlex.quote(folder)} && ./run.sh'
