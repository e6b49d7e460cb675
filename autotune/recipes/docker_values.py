"""The kinds of value that Docker's options take, each converted between the command line's form and the engine's."""

from __future__ import annotations

import csv
import io
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_NANOSECONDS = {"h": 3600 * 10**9, "m": 60 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# The engine keeps the text of a seccomp profile, where the `docker` command takes the name of its file.
INLINE_PROFILE = "seccomp={"


@dataclass(frozen=True)
class Kind:
    """How an option's value is converted."""

    read: Callable[[Any], Iterable[str | None]]  # the engine's value -> the text of each flag that gives it
    write: Callable[[Any, str], Any]  # the engine's value so far, and one flag's text -> the engine's new value
    takes_value: bool = True
    repeats: bool = False


def is_on(text: str) -> bool:
    return text.lower() not in ("false", "0")


def _single(spell: Callable[[Any], str], parse: Callable[[str], Any]) -> Kind:
    """Make the kind of an option that is given once, and whose empty value or zero means that it is not given."""
    return Kind(lambda value: [spell(value)] if value else [], lambda _, text: parse(text))


def _listed(spell: Callable[[Any], str], parse: Callable[[str], Any]) -> Kind:
    def write(items: Sequence[Any] | None, text: str) -> list[Any]:
        return [*(item for item in items or () if item != parse(text)), parse(text)]

    return Kind(lambda items: map(spell, items), write, repeats=True)


def _mapped(separator: str) -> Kind:
    def read(pairs: Mapping[str, str]) -> Iterator[str]:
        return (f"{key}{separator}{value}" if value else key for key, value in pairs.items())

    return Kind(read, lambda pairs, text: {**(pairs or {}), **dict([text.partition(separator)[::2]])}, repeats=True)


def _spell_size(count: int) -> str:
    units = (("g", 1 << 30), ("m", 1 << 20), ("", 1))
    return next(f"{count // size}{unit}" for unit, size in units if count % size == 0)


def _size(text: str) -> int:
    found = re.fullmatch(r"(-?[\d.]+) ?([kmgt]?)i?b?", text.strip().lower())
    if not found:
        raise ValueError("a size is written like 16g")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def _spell_duration(nanoseconds: int) -> str:
    return next(f"{nanoseconds // size}{unit}" for unit, size in _NANOSECONDS.items() if nanoseconds % size == 0)


def _duration(text: str) -> int:
    return sum(round(float(count) * _NANOSECONDS[unit]) for count, unit in re.findall(r"([\d.]+)([a-z]+)", text))


def _read_restart(policy: Mapping[str, Any]) -> Iterator[str]:
    if policy.get("Name") not in (None, "", "no"):
        retries = policy.get("MaximumRetryCount")
        yield f"{policy['Name']}:{retries}" if retries else policy["Name"]


def _write_restart(_: object, text: str) -> dict[str, Any]:
    name, _, retries = text.partition(":")
    return {"Name": name, "MaximumRetryCount": int(retries or 0)}


def _write_ulimit(limits: Sequence[Mapping[str, Any]] | None, text: str) -> list[Mapping[str, Any]]:
    name, _, numbers = text.partition("=")
    soft, _, hard = numbers.replace("unlimited", "-1").partition(":")
    others = [limit for limit in limits or () if limit["Name"] != name]
    return [*others, {"Name": name, "Soft": int(soft), "Hard": int(hard or soft)}]


def _device(text: str) -> dict[str, str]:
    on_host, *rest = text.split(":")
    permissions = rest.pop() if rest and not rest[-1].startswith("/") else "rwm"
    return {"PathOnHost": on_host, "PathInContainer": rest[0] if rest else on_host, "CgroupPermissions": permissions}


def _spell_device(device: Mapping[str, str]) -> str:
    return f"{device['PathOnHost']}:{device['PathInContainer']}:{device['CgroupPermissions'] or 'rwm'}"


def _read_gpus(requests: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield each request but those by CDI name, which the command line gives as --device."""
    for request in requests:
        if request.get("Driver") == "cdi":
            continue
        ids, count = request.get("DeviceIDs"), request.get("Count", 0)
        fields = [f"device={','.join(ids)}" if ids else str(count) if count > 0 else "all"]
        fields += [f"driver={request['Driver']}"] if request.get("Driver") else []
        capabilities = [name for names in request.get("Capabilities") or () for name in names if name != "gpu"]
        fields += [f"capabilities={','.join(capabilities)}"] if capabilities else []
        yield _comma_separated(fields)


def _comma_separated(fields: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()


def _read_ports(bindings: Mapping[str, Any]) -> Iterator[str]:
    for port, bound in bindings.items():
        for binding in bound or ():
            address = f"[{binding['HostIp']}]" if ":" in binding["HostIp"] else binding["HostIp"]
            yield f"{address}:{binding['HostPort']}:{port.removesuffix('/tcp')}".lstrip(":")


def _write_port(bindings: Mapping[str, Any] | None, text: str) -> dict[str, Any]:
    address, outer, inner = ["", "", *text.rsplit(":", 2)][-3:]
    port, bindings = _with_protocol(inner), bindings or {}
    return {**bindings, port: [*bindings.get(port, ()), {"HostIp": address.strip("[]"), "HostPort": outer}]}


def _with_protocol(port: str) -> str:
    return port if "/" in port else f"{port}/tcp"


def spell_mount(mount: Mapping[str, Any]) -> str:
    bind, volume, tmpfs = (mount.get(key) or {} for key in ("BindOptions", "VolumeOptions", "TmpfsOptions"))
    driver = volume.get("DriverConfig") or {}
    fields = {
        "type": mount["Type"],
        "source": mount.get("Source"),
        "target": mount["Target"],
        "readonly": mount.get("ReadOnly") and "true",
        "bind-propagation": bind.get("Propagation"),
        "volume-nocopy": volume.get("NoCopy") and "true",
        "volume-subpath": volume.get("Subpath"),
        "volume-driver": driver.get("Name"),
        "tmpfs-size": tmpfs.get("SizeBytes"),
        "tmpfs-mode": tmpfs.get("Mode") and f"{tmpfs['Mode']:o}",
    }
    options = [f"volume-opt={key}={value}" for key, value in (driver.get("Options") or {}).items()]
    return _comma_separated([*(f"{key}={value}" for key, value in fields.items() if value), *options])


def _not_for_the_engine(_: object, text: str) -> None:
    raise ValueError("its value depends on the host, so the launcher resolves it")


def _read_health_command(test: Sequence[str]) -> Iterator[str]:
    """Yield the check as a shell command, the only form that `docker run` takes."""
    if test[1:]:
        yield test[1] if test[0] == "CMD-SHELL" else shlex.join(test[1:])


TEXT = _single(str, str)
NUMBER = _single(str, int)
NUMBER_OR_ZERO = Kind(lambda value: [str(value)], lambda _, text: int(text))
SIZE = _single(_spell_size, _size)
CPUS = _single(lambda nano: f"{nano / 1e9:g}", lambda text: int(float(text) * 1e9))
DURATION = _single(_spell_duration, _duration)
SWITCH = Kind(lambda value: [None] if value else [], lambda _, text: is_on(text), takes_value=False)
LIST = _listed(str, str)
PAIRS = _mapped("=")
TMPFS = _mapped(":")
HOSTS = _listed(str, lambda text: re.sub("[:=]", ":", text, count=1))
DEVICES = _listed(_spell_device, _device)
ULIMITS = Kind(lambda limits: map("{Name}={Soft}:{Hard}".format_map, limits), _write_ulimit, repeats=True)
RESTART = Kind(_read_restart, _write_restart)
PORTS = Kind(_read_ports, _write_port, repeats=True)
EXPOSED = _listed(lambda port: port.removesuffix("/tcp"), _with_protocol)
GPUS = Kind(_read_gpus, _not_for_the_engine)
MOUNTS = Kind(lambda mounts: map(spell_mount, mounts), _not_for_the_engine, repeats=True)
HEALTH_COMMAND = Kind(_read_health_command, lambda _, text: ["CMD-SHELL", text])
NO_HEALTH_COMMAND = Kind(lambda test: [None] if test == ["NONE"] else [], lambda *_: ["NONE"], takes_value=False)
