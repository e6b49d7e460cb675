"""The servers that are running, each of which can be the start of a study."""

from __future__ import annotations

from collections.abc import Sequence

from autotune.containers.containers import open_docker, running_servers
from autotune.errors import HostUnavailable
from autotune.recipes import engine_of, model_of
from autotune.records import LOCAL, host_name
from autotune.report.wording import printable

_OTHERWISE = "Or give a recipe, a launch script, a Compose file or a model's name: autotune study plan FILE"


def servers_document(hosts: Sequence[str]) -> dict[str, list[dict[str, str | None]]]:
    """Commands are left out, since they may hold a key."""
    servers: list[dict[str, str | None]] = []
    for host in hosts:
        with open_docker(host) as dockerd:
            servers += [
                {"host": host, "container": one.container, "engine": engine_of(one.argv), "model": model_of(one.argv)}
                for one in running_servers(dockerd)
            ]
    return {"servers": servers}


def listing(hosts: Sequence[str]) -> str:
    lines = []
    for host in hosts:
        try:
            servers = servers_document([host])["servers"]
        except HostUnavailable as error:
            lines.append(str(error))
            continue
        if not servers:
            lines.append(f"No vLLM, SGLang or llama.cpp server runs in a container on {host_name(host)}.")
            continue
        lines.append(f"Servers that run on {host_name(host)}:")
        for server in servers:
            name, where = server["container"], "" if host == LOCAL else f" --host {host}"
            lines.append(printable(f"  {name}: {server['model'] or 'a model'} on {server['engine']}"))
            lines.append(f"    autotune study plan container:{name} --pause {name}{where}")
    return "\n".join([*lines, _OTHERWISE])
