"""A recipe's `docker run` flags, applied to a layout."""

from __future__ import annotations

import csv
import posixpath
import re
from collections.abc import Iterable

from autotune.errors import InputError
from autotune.hosts.agent import machine
from autotune.hosts.host import Host
from autotune.launch import Flag, Mount
from autotune.launchers.docker import seccomp
from autotune.launchers.docker.layout import Layout
from autotune.recipes.docker_options import OPTIONS, set_option, use_of
from autotune.recipes.docker_values import INLINE_PROFILE


def apply_flags(layout: Layout, flags: Iterable[Flag], host: Host) -> None:
    for flag, value in flags:
        try:
            _apply(layout, flag, value or "", host)
        except (ValueError, KeyError) as error:
            raise InputError(
                f"The recipe's docker flag {flag} {value} cannot be used: {error}. Correct it, or take it out."
            ) from None


def _apply(layout: Layout, flag: str, value: str, host: Host) -> None:
    if flag == "--network" and (value == "none" or value.startswith("container:")):
        raise ValueError("the probes could not reach the server; --untrusted cuts its network and leaves them a way in")
    if flag == "--gpus" or (flag == "--device" and value.startswith("nvidia.com/")):
        layout.gpus = value.strip("\"'")
    elif (flag, value) == ("--runtime", "nvidia"):
        layout.gpus = layout.gpus or "all"
    elif flag in ("--volume", "--mount"):
        _mount(layout, Mount.of(flag, value), host, is_tmpfs="type=tmpfs" in value.split(","))
        if flag == "--mount":
            _note_driver(layout, value, host)
    elif flag == "--env-file":
        _env_file(layout, value, host)
    elif flag == "--security-opt":
        set_option(layout.options, flag, _with_profile(value, host))
    elif flag not in OPTIONS or (flag == "--network" and value.startswith("name=")):
        named = f"{flag} {value}" if flag in OPTIONS else flag
        layout.notes.append(f"The docker flag {named} is not applied to trials; an export keeps it.")
    elif use_of(flag) in ("trial", "untrusted"):
        set_option(layout.options, flag, expanded(value, host))


def expanded(text: str, host: Host) -> str:
    """As the host's shell would have expanded it."""
    account = host.account
    known = {
        "HOME": account["home"],
        "PWD": account["cwd"],
        "HF_HOME": account["hf_home"],
        "USER": account["user"],
        "UID": str(account["uid"]),
        "HOSTNAME": account["hostname"],
    }
    commands = {
        "pwd": "${PWD}",
        "id -u": "${UID}",
        "id -g": str(account["gid"]),
        "hostname": "${HOSTNAME}",
        "whoami": "${USER}",
        "id -un": "${USER}",
    }
    for command, output in commands.items():
        text = text.replace(f"$({command})", output)

    def expand(match: re.Match[str]) -> str:
        name, default = match[1] or match[3], match[2]
        value = known.get(name) or host.call(machine.variable, name) or default
        if not value:
            raise ValueError(f"${name} is not set on {host}")
        return value

    return re.sub(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)", expand, text)


def _host_path(text: str, host: Host) -> str:
    """An absolute path on the host. A bare name is a volume, and stays as it is."""
    text = re.sub(r"^~(?=/|$)", lambda _: host.account["home"], expanded(text, host))
    is_path = text.startswith(".") or "/" in text
    return posixpath.normpath(posixpath.join(host.account["cwd"], text)) if is_path else text


def _mount(layout: Layout, mount: Mount, host: Host, *, is_tmpfs: bool) -> None:
    """Add a mount, unless it is a volume with no name, which is as empty and short-lived as the container's disk."""
    if not mount.target:
        raise ValueError("it names no target")
    if is_tmpfs:
        set_option(layout.options, "--tmpfs", mount.target)
    elif mount.source:
        layout.mount(_host_path(mount.source, host), _host_path(mount.target, host), mount.mode)


def _note_driver(layout: Layout, value: str, host: Host) -> None:
    """Keep how a volume is to be made, if that is not as an empty folder."""
    fields = [expanded(field, host).partition("=")[::2] for field in next(csv.reader([value]))]
    options = dict(text.partition("=")[::2] for key, text in fields if key == "volume-opt")
    driver, name = dict(fields).get("volume-driver"), expanded(Mount.of("--mount", value).source, host)
    if name and (options or driver):
        layout.volumes[name] = (driver, options)


def _env_file(layout: Layout, value: str, host: Host) -> None:
    if (text := host.call(machine.read, _host_path(value, host))) is None:
        raise ValueError(f"there is no such file on {host}; give its full path")
    pairs = (line.strip().partition("=") for line in text.lstrip("\ufeff").splitlines())
    layout.env |= {name: setting for name, equals, setting in pairs if equals and not name.startswith("#")}


def _with_profile(value: str, host: Host) -> str:
    """Return a --security-opt with the text of a seccomp profile in place of its file, as `docker` sends it."""
    named = re.fullmatch(r"seccomp[=:](.+)", value)
    if not named or named[1] in ("unconfined", "builtin") or value.startswith(INLINE_PROFILE):
        return value
    if named[1] == seccomp.IO_URING:
        return seccomp.io_uring_option() or "seccomp=builtin"
    if (profile := host.call(machine.read, _host_path(named[1], host))) is None:
        raise ValueError(f"there is no such file on {host}; give its full path")
    return f"seccomp={profile}"
