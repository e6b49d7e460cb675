"""A recipe's `docker run` flags, applied to a layout."""

from __future__ import annotations

import csv
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import Any

from autotune.errors import InputError
from autotune.hosts.agent import machine
from autotune.hosts.host import Host
from autotune.launchers.docker import seccomp
from autotune.launchers.docker.layout import Layout


def _size(text: str) -> int:
    found = re.fullmatch(r"(-?[\d.]+) ?([kmgt]?)i?b?", text.strip().lower())
    if not found:
        raise ValueError("a size is written like 16g")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def _switch(text: str) -> bool:
    return text.lower() not in ("false", "0")


# flag -> the SDK's keyword, and how its value is read
_SINGLE: dict[str, tuple[str, Callable[[str], Any]]] = {
    "--user": ("user", str),
    "--workdir": ("working_dir", str),
    "--hostname": ("hostname", str),
    "--ipc": ("ipc_mode", str),
    "--pid": ("pid_mode", str),
    "--uts": ("uts_mode", str),
    "--userns": ("userns_mode", str),
    "--cgroupns": ("cgroupns", str),
    "--network": ("network_mode", str),
    "--runtime": ("runtime", str),
    "--cpuset-cpus": ("cpuset_cpus", str),
    "--cpuset-mems": ("cpuset_mems", str),
    "--shm-size": ("shm_size", _size),
    "--memory": ("mem_limit", _size),
    "--memory-swap": ("memswap_limit", _size),
    "--memory-reservation": ("mem_reservation", _size),
    "--memory-swappiness": ("mem_swappiness", int),
    "--cpu-shares": ("cpu_shares", int),
    "--pids-limit": ("pids_limit", int),
    "--oom-score-adj": ("oom_score_adj", int),
    "--cpus": ("nano_cpus", lambda text: int(float(text) * 1e9)),
    "--privileged": ("privileged", _switch),
    "--read-only": ("read_only", _switch),
    "--oom-kill-disable": ("oom_kill_disable", _switch),
}
_LISTS = {
    "--cap-add": "cap_add",
    "--cap-drop": "cap_drop",
    "--group-add": "group_add",
    "--device": "devices",
    "--device-cgroup-rule": "device_cgroup_rules",
    "--dns": "dns",
    "--volumes-from": "volumes_from",
}
_PAIRS = {"--add-host": ("extra_hosts", "[:=]"), "--sysctl": ("sysctls", "="), "--tmpfs": ("tmpfs", ":")}
# These concern the owner's own container, or the terminal. A trial has its own name, port, labels, log and lifetime.
_REPLACED = re.compile(
    r"--(name|restart|rm|replace|detach|interactive|tty|attach|quiet|init|sig-proxy|publish(-all)?|expose|label(-file)?"
    r"|entrypoint|env|pull|platform|cidfile|log-\w+|health-[\w-]+|no-healthcheck|stop-\w+|network-alias|ip6?)"
)


def is_replaced(flag: str) -> bool:
    return bool(_REPLACED.fullmatch(flag))


def apply_flags(layout: Layout, flags: Iterable[tuple[str, str | None]], host: Host) -> None:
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
    elif flag in _SINGLE:
        keyword, read = _SINGLE[flag]
        layout.options[keyword] = read(_expanded(value, host))
    elif flag in _LISTS:
        _append(layout, _LISTS[flag], _expanded(value, host))
    elif flag in _PAIRS:
        key, text = [*re.split(_PAIRS[flag][1], value, maxsplit=1), ""][:2]
        layout.options.setdefault(_PAIRS[flag][0], {})[key] = text
    elif flag in _SPECIAL:
        _SPECIAL[flag](layout, value, host)
    elif not is_replaced(flag):
        layout.notes.append(f"The docker flag {flag} is not applied to trials; an export keeps it.")


def _append(layout: Layout, keyword: str, value: str) -> None:
    values = layout.options.setdefault(keyword, [])
    if value not in values:
        values.append(value)


def _expanded(text: str, host: Host) -> str:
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
    text = re.sub(r"^~(?=/|$)", lambda _: host.account["home"], _expanded(text, host))
    is_path = text.startswith(".") or "/" in text
    return posixpath.normpath(posixpath.join(host.account["cwd"], text)) if is_path else text


def _volume(layout: Layout, value: str, host: Host) -> None:
    source, *rest = re.split(r":(?![^{]*\})", value)
    if not rest:
        return  # an anonymous volume, which would be as empty and short-lived as the container's own disk
    rest[0] = _host_path(rest[0], host)
    layout.mount(_host_path(source, host), *rest[:2])


def _mount(layout: Layout, value: str, host: Host) -> None:
    fields = {key: text for key, _, text in (field.partition("=") for field in next(csv.reader([value])))}
    target = fields.get("target") or fields.get("dst") or fields["destination"]
    if fields.get("type") == "tmpfs":
        layout.options.setdefault("tmpfs", {})[target] = ""
    elif source := fields.get("source") or fields.get("src"):
        read_only = _switch(fields.get("readonly", fields.get("ro", "false")))
        layout.mount(_host_path(source, host), target, "ro" if read_only else "rw")


def _ulimit(layout: Layout, value: str, host: Host) -> None:
    name, _, limits = value.partition("=")
    soft, _, hard = limits.replace("unlimited", "-1").partition(":")
    layout.ulimits[name] = (int(soft), int(hard or soft))


def _env_file(layout: Layout, value: str, host: Host) -> None:
    if (text := host.call(machine.read, _host_path(value, host))) is None:
        raise ValueError(f"there is no such file on {host}; give its full path")
    pairs = (line.strip().partition("=") for line in text.lstrip("\ufeff").splitlines())
    layout.env |= {name: setting for name, equals, setting in pairs if equals and not name.startswith("#")}


def _security(layout: Layout, value: str, host: Host) -> None:
    """The `docker` command reads a seccomp profile's file itself, and sends the engine its text."""
    named = re.fullmatch(r"seccomp[=:](.+)", value)
    if named and named[1] == seccomp.IO_URING:
        value = seccomp.io_uring_option() or "seccomp=builtin"
    elif named and named[1] not in ("unconfined", "builtin"):
        if (profile := host.call(machine.read, _host_path(named[1], host))) is None:
            raise ValueError(f"there is no such file on {host}; give its full path")
        value = f"seccomp={profile}"
    _append(layout, "security_opt", value)


_SPECIAL = {
    "--security-opt": _security,
    "--volume": _volume,
    "--mount": _mount,
    "--ulimit": _ulimit,
    "--env-file": _env_file,
}
