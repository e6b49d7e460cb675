"""The one table of `docker run` options. To support another option, add a row to `_ROWS`.

A row says how the option is spelled on a command line, in `docker inspect`, in a Compose file and in a sparkrun recipe,
and whether a trial gets it. Every reader, launcher and export works from these rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from autotune.launch import Flag
from autotune.recipes import docker_values as kinds
from autotune.recipes.docker_values import CPUS, DURATION, LIST, NUMBER, NUMBER_OR_ZERO, PAIRS, SIZE, SWITCH, TEXT

# Which containers get an option:
#   trial      every trial, except under --untrusted
#   untrusted  every trial, since it can only narrow what a container may do
#   owner      only the owner's own container; a trial has its own name, ports, labels, log and lifetime
#   command    it is a part of the server's command or environment, which a Launch holds by themselves
Use = Literal["trial", "untrusted", "owner", "command"]


@dataclass(frozen=True)
class DockerOption:
    """One option of `docker run`."""

    flag: str
    kind: kinds.Kind
    # Its place in `docker inspect`, and in the request that creates a container. `Endpoint` is the main network's.
    field: str
    use: Use
    compose: tuple[str, ...]  # its keys in a Compose service
    sparkrun: str  # its key in a recipe's `executor_config`
    aliases: tuple[str, ...]
    defaults: tuple[str, ...]  # what Docker fills in when the option is not given


def _row(
    flags: str,
    kind: kinds.Kind,
    field: str = "",
    use: Use = "trial",
    *,
    compose: str = "",
    sparkrun: str = "",
    defaults: str = "",
) -> DockerOption:
    """Make a row. Each list is written as words with spaces between them, and the long flag comes first."""
    flag, *aliases = flags.split()
    return DockerOption(
        flag, kind, field, use, tuple(compose.split()), sparkrun, tuple(aliases), tuple(defaults.split())
    )


_LIMITS = "deploy.resources.limits"
_ROWS = (
    _row("--name", TEXT, "Name", "owner", compose="container_name"),
    _row("--restart", kinds.RESTART, "HostConfig.RestartPolicy", "owner", compose="restart", sparkrun="restart_policy"),
    _row("--rm", SWITCH, "HostConfig.AutoRemove", "owner", sparkrun="auto_remove"),
    _row("--init", SWITCH, "HostConfig.Init", "owner", compose="init"),
    _row("--interactive -i", SWITCH, "Config.OpenStdin", "owner"),
    _row("--tty -t", SWITCH, "Config.Tty", "owner"),
    _row("--stop-signal", TEXT, "Config.StopSignal", "owner", compose="stop_signal"),
    _row("--stop-timeout", NUMBER_OR_ZERO, "Config.StopTimeout", "owner"),
    # The process
    _row("--entrypoint", TEXT, use="command", sparkrun="entrypoint"),
    _row("--env -e", LIST, use="command"),
    _row("--env-file", LIST),
    _row("--user -u", TEXT, "Config.User", compose="user", sparkrun="user"),
    _row("--group-add", LIST, "HostConfig.GroupAdd", compose="group_add"),
    _row("--workdir -w", TEXT, "Config.WorkingDir", "untrusted", compose="working_dir"),
    # Devices and privileges
    _row("--gpus", kinds.GPUS, "HostConfig.DeviceRequests", "untrusted", sparkrun="gpus"),
    _row("--runtime", TEXT, "HostConfig.Runtime", compose="runtime", defaults="runc"),
    _row("--device", kinds.DEVICES, "HostConfig.Devices", compose="devices", sparkrun="devices"),
    _row("--device-cgroup-rule", LIST, "HostConfig.DeviceCgroupRules", compose="device_cgroup_rules"),
    _row("--privileged", SWITCH, "HostConfig.Privileged", compose="privileged", sparkrun="privileged"),
    _row("--cap-add", LIST, "HostConfig.CapAdd", compose="cap_add", sparkrun="cap_add"),
    _row("--cap-drop", LIST, "HostConfig.CapDrop", compose="cap_drop"),
    _row("--security-opt", LIST, "HostConfig.SecurityOpt", compose="security_opt", sparkrun="security_opt"),
    _row("--ipc", TEXT, "HostConfig.IpcMode", compose="ipc", sparkrun="ipc", defaults="private"),
    _row("--pid", TEXT, "HostConfig.PidMode", compose="pid"),
    _row("--uts", TEXT, "HostConfig.UTSMode", compose="uts"),
    _row("--userns", TEXT, "HostConfig.UsernsMode", compose="userns_mode"),
    _row("--cgroupns", TEXT, "HostConfig.CgroupnsMode", compose="cgroup"),
    _row("--cgroup-parent", TEXT, "HostConfig.CgroupParent", compose="cgroup_parent"),
    _row("--sysctl", PAIRS, "HostConfig.Sysctls", compose="sysctls"),
    # Limits
    _row("--shm-size", SIZE, "HostConfig.ShmSize", "untrusted", compose="shm_size", sparkrun="shm_size",
         defaults="64m"),
    _row("--memory -m", SIZE, "HostConfig.Memory", "untrusted", compose=f"mem_limit {_LIMITS}.memory",
         sparkrun="memory_limit"),
    _row("--memory-swap", SIZE, "HostConfig.MemorySwap", compose="memswap_limit"),
    _row("--memory-reservation", SIZE, "HostConfig.MemoryReservation",
         compose="mem_reservation deploy.resources.reservations.memory"),
    _row("--memory-swappiness", NUMBER_OR_ZERO, "HostConfig.MemorySwappiness", compose="mem_swappiness"),
    _row("--oom-kill-disable", SWITCH, "HostConfig.OomKillDisable", compose="oom_kill_disable"),
    _row("--oom-score-adj", NUMBER, "HostConfig.OomScoreAdj", compose="oom_score_adj"),
    _row("--cpus", CPUS, "HostConfig.NanoCpus", "untrusted", compose=f"cpus {_LIMITS}.cpus"),
    _row("--cpuset-cpus", TEXT, "HostConfig.CpusetCpus", "untrusted", compose="cpuset"),
    _row("--cpuset-mems", TEXT, "HostConfig.CpusetMems"),
    _row("--cpu-shares -c", NUMBER, "HostConfig.CpuShares", compose="cpu_shares"),
    _row("--cpu-period", NUMBER, "HostConfig.CpuPeriod", "untrusted", compose="cpu_period"),
    _row("--cpu-quota", NUMBER, "HostConfig.CpuQuota", "untrusted", compose="cpu_quota"),
    _row("--blkio-weight", NUMBER, "HostConfig.BlkioWeight", compose="blkio_config.weight"),
    _row("--pids-limit", NUMBER, "HostConfig.PidsLimit", compose=f"pids_limit {_LIMITS}.pids"),
    _row("--ulimit", kinds.ULIMITS, "HostConfig.Ulimits", sparkrun="ulimit"),
    # The network
    _row("--network --net", TEXT, "HostConfig.NetworkMode", sparkrun="network", defaults="default bridge"),
    _row("--network-alias --net-alias", LIST, "Endpoint.Aliases", "owner"),
    _row("--ip", TEXT, "Endpoint.IPAMConfig.IPv4Address", "owner"),
    _row("--ip6", TEXT, "Endpoint.IPAMConfig.IPv6Address", "owner"),
    _row("--publish -p", kinds.PORTS, "HostConfig.PortBindings", "owner", compose="ports"),
    _row("--publish-all -P", SWITCH, "HostConfig.PublishAllPorts", "owner"),
    _row("--expose", kinds.EXPOSED, "Config.ExposedPorts", "owner"),
    _row("--hostname -h", TEXT, "Config.Hostname", compose="hostname"),
    _row("--domainname", TEXT, "Config.Domainname", compose="domainname"),
    _row("--add-host", kinds.HOSTS, "HostConfig.ExtraHosts", compose="extra_hosts"),
    _row("--dns", LIST, "HostConfig.Dns", compose="dns"),
    _row("--dns-search", LIST, "HostConfig.DnsSearch", compose="dns_search"),
    _row("--dns-option", LIST, "HostConfig.DnsOptions", compose="dns_opt"),
    # Files
    _row("--volume -v", LIST, "HostConfig.Binds", sparkrun="volumes"),
    _row("--mount", kinds.MOUNTS, "HostConfig.Mounts"),
    _row("--volumes-from", LIST, "HostConfig.VolumesFrom", compose="volumes_from"),
    _row("--tmpfs", kinds.TMPFS, "HostConfig.Tmpfs", compose="tmpfs"),
    _row("--read-only", SWITCH, "HostConfig.ReadonlyRootfs", compose="read_only"),
    # Health, log and labels
    _row("--health-cmd", kinds.HEALTH_COMMAND, "Config.Healthcheck.Test", "owner"),
    _row("--no-healthcheck", kinds.NO_HEALTH_COMMAND, "Config.Healthcheck.Test", "owner"),
    _row("--health-interval", DURATION, "Config.Healthcheck.Interval", "owner"),
    _row("--health-timeout", DURATION, "Config.Healthcheck.Timeout", "owner"),
    _row("--health-start-period", DURATION, "Config.Healthcheck.StartPeriod", "owner"),
    _row("--health-start-interval", DURATION, "Config.Healthcheck.StartInterval", "owner"),
    _row("--health-retries", NUMBER, "Config.Healthcheck.Retries", "owner"),
    _row("--log-driver", TEXT, "HostConfig.LogConfig.Type", "owner"),
    _row("--log-opt", PAIRS, "HostConfig.LogConfig.Config", "owner"),
    _row("--label -l", PAIRS, "Config.Labels", "owner", sparkrun="labels"),
    # These tell the `docker` command what to do, and are no part of the container.
    *(_row(flags, SWITCH, use="owner") for flags in ("--detach -d", "--quiet -q", "--sig-proxy", "--replace")),
    *(_row(flags, SWITCH, use="owner") for flags in ("--disable-content-trust", "--use-api-socket")),
    *(_row(flags, TEXT, use="owner") for flags in ("--attach -a", "--pull", "--platform", "--cidfile", "--label-file")),
)  # fmt: skip

OPTIONS = {row.flag: row for row in _ROWS}
LONG_NAMES = {alias: row.flag for row in _ROWS for alias in row.aliases}


def use_of(flag: str) -> Use | None:
    """Return which containers get the option, or None for one that the table lacks."""
    return OPTIONS[flag].use if flag in OPTIONS else None


def is_switch(flag: str) -> bool:
    return flag in OPTIONS and not OPTIONS[flag].kind.takes_value


def value_at(document: Any, path: str) -> Any:
    """Return the value under a dotted path of keys, or None if one of them is missing."""
    for key in path.split("."):
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def inspected_flags(inspected: Mapping[str, Any]) -> Iterator[Flag]:
    """Yield the options that give a container these fields, without those that Docker fills in by itself."""
    for row in _ROWS:
        value = value_at(inspected, row.field)
        if value is not None:
            yield from ((row.flag, text) for text in row.kind.read(value) if text not in row.defaults)


def set_option(values: dict[str, Any], flag: str, text: str = "") -> None:
    """Add an option to `values`, which holds the engine's form of each by its flag. May raise ValueError."""
    values[flag] = OPTIONS[flag].kind.write(values.get(flag), text)


def create_request(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the body of the engine's request to create a container with these options, but for its name."""
    fields: dict[str, Any] = {"Config": {}, "HostConfig": {}}
    for flag, value in values.items():
        *parents, key = OPTIONS[flag].field.split(".")
        place = fields
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = value
    request = {**fields["Config"], "HostConfig": fields["HostConfig"]}
    request["ExposedPorts"] = {port: {} for port in (*values.get("--expose", ()), *values.get("--publish", ()))}
    if "Endpoint" in fields:
        request["NetworkingConfig"] = {"EndpointsConfig": {values["--network"]: fields["Endpoint"]}}
    return request
