"""`autotune doctor` with no server: what is wrong with a host, and how to fix it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from autotune.errors import HostUnavailable
from autotune.hosts.agent import load, lock, machine, watchdog
from autotune.hosts.context import HostContext
from autotune.hosts.disturbance import GPU_PERCENT, STUCK_CLOCK_MHZ, describe_cpu, is_crowded
from autotune.hosts.host import Host, open_host
from autotune.hosts.locking import describe
from autotune.hosts.memory import rival
from autotune.records import LaunchOptions
from autotune.secrets import Secrets

_LOW_DISK_GIB = 20
_FULL_DISK_GIB = 1
_CPU_SAMPLE_S = 0.5
_BUSY_HOST = "Stop it, or wait for it to end: trials that it slows are measured again."


@dataclass(frozen=True)
class HostCheck:
    """One line of `doctor`'s answer."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None


def doctor(host_name: str) -> list[HostCheck]:
    with open_host(host_name) as host:
        link = "host" if host.is_local else "ssh"
        try:
            account = host.account
            found = [HostCheck(link, "ok", f"{account['hostname']}, {account['system']} on {account['architecture']}")]
            for examine in (_docker, _cpu, _gpu, _memory, _disk, _lock):
                found += examine(host)
        except HostUnavailable as error:
            return [_failed(link, error)]
    return found


def _failed(name: str, error: HostUnavailable) -> HostCheck:
    """Make a failed check of a host's error, whose last sentence is its fix."""
    detail, _, fix = str(error).rpartition(". ")
    return HostCheck(name, "fail", detail or fix, fix if detail else None)


def _docker(host: Host) -> Iterator[HostCheck]:
    from autotune.hosts.dockerd import Dockerd

    try:
        with closing(Dockerd(host)) as dockerd, dockerd.client() as client:
            info, has_gpu = client.info(), dockerd.gpu_driver is not None
            left = dockerd.labelled("autotune.study")
    except HostUnavailable as error:
        yield _failed("docker", error)
        return
    if info["Name"] == host.account["hostname"]:
        yield HostCheck("docker", "ok", f"engine {info['ServerVersion']}")
    else:
        fix = "If that is another machine, run `docker context use default` and name it with --host."
        yield HostCheck("docker", "warn", f"engine {info['ServerVersion']} runs on {info['Name']}", fix)
    if host.gpu and not has_gpu:
        fix = "Install the NVIDIA Container Toolkit, and restart Docker."
        yield HostCheck("docker gpu", "fail", "containers cannot use the GPU", fix)
    orphans = [one for one in left if host.call(lock.other_holder, one["Labels"].get("autotune.lock", "")) is None]
    if orphans:
        names = ", ".join(one["Names"][0].lstrip("/") for one in orphans)
        yield HostCheck(
            "leftovers",
            "warn",
            f"a killed study left {names}",
            "Run `autotune study stop` or `resume`; for a study that was never stored, `docker rm -f`.",
        )
    yield _space("docker disk", host, info["DockerRootDir"])


def _cpu(host: Host) -> Iterator[HostCheck]:
    cpu = host.call(load.cpu_now, host.own_pids, _CPU_SAMPLE_S)
    if cpu and is_crowded(cpu):
        yield HostCheck("cpu", "warn", describe_cpu(cpu), _BUSY_HOST)
    elif cpu:
        yield HostCheck("cpu", "ok", f"{cpu['others']:.1f} of {cpu['cores']} cores are busy")


def _gpu(host: Host) -> Iterator[HostCheck]:
    if not host.gpu:
        fix = "Name a Spark with --host, or check its driver. `autotune demo` needs no GPU."
        yield HostCheck("gpu", "warn", "nvidia-smi finds none", fix)
        return
    now = host.call(watchdog.gpu_now)
    detail = f"{host.gpu['name']}, driver {host.gpu['driver']}"
    detail += f", {now['temperature_c']:g} C" if "temperature_c" in now else ""
    clock, busy = now.get("clock_mhz"), now.get("busy_percent")
    if now.get("throttled"):
        yield HostCheck("gpu", "warn", f"{detail}, throttled", "Let it cool. If that does not help, unplug it briefly.")
    elif clock and busy and clock < STUCK_CLOCK_MHZ:  # an idle GPU's clock says nothing
        fix = "Its clock is stuck or capped. Shut the host down, and unplug it for a minute."
        yield HostCheck("gpu", "warn", f"{detail}, busy at only {clock:.0f} MHz", fix)
    else:
        yield HostCheck("gpu", "ok", detail)
    if busy and busy >= GPU_PERCENT:
        programs = ", ".join(host.call(load.gpu_now, [])["programs"].values()) or "another program"
        yield HostCheck("gpu load", "warn", f"{busy:.0f}% busy with {programs}", _BUSY_HOST)


def _memory(host: Host) -> Iterator[HostCheck]:
    if not (now := host.call(machine.memory)):
        yield HostCheck("memory", "warn", "no /proc/meminfo, so no watchdog", "Serve on a Linux host, with --host.")
        return
    detail = f"{now['available_gib']:.0f} of {now['total_gib']:.0f} GiB available"
    if holder := rival(host, None):
        yield _failed("memory", HostUnavailable(holder))
    elif now["available_gib"] < max(LaunchOptions.memory_floor_gib, now["total_gib"] / 2):
        yield HostCheck("memory", "warn", detail, "Close what you can; `top -o %MEM` shows what holds it.")
    else:
        yield HostCheck("memory", "ok", detail)


def _disk(host: Host) -> Iterator[HostCheck]:
    yield _space("disk", host, host.account["hub"])


def _space(name: str, host: Host, path: str) -> HostCheck:
    free_gib = host.call(machine.free_disk_gib, path)
    detail = f"{free_gib:.0f} GiB free for {path}"
    if free_gib >= _LOW_DISK_GIB:
        return HostCheck(name, "ok", detail)
    fix = "Free some space; `docker system df` and `hf cache ls` show what takes it."
    return HostCheck(name, "fail" if free_gib < _FULL_DISK_GIB else "warn", detail, fix)


def _lock(host: Host) -> Iterator[HostCheck]:
    holder = host.call(lock.other_holder, HostContext(host, LaunchOptions(), Secrets()).lock_path)
    if holder is None:
        yield HostCheck("lock", "ok", "no study is running here")
    else:
        yield HostCheck("lock", "warn", f"held by {describe(holder)}", "Wait for it, or run `autotune study stop`.")
