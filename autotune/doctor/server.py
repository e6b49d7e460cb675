"""From SERVER, a URL or `container:NAME`, to its examination."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime

import httpx

from autotune.client.endpoint import listed_models
from autotune.client.http import run
from autotune.containers.containers import OwnersContainer, find_container
from autotune.containers.pausing import reached_at
from autotune.diagnosis import Evidence
from autotune.doctor.checkup import Checkup, OnStep, evidence_of, examine
from autotune.doctor.pages import engine_of, read_pages
from autotune.engines import Engine, engine_for
from autotune.engines.values import json_object
from autotune.errors import AutotuneError
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.host import Host, open_host
from autotune.launchers import model_facts
from autotune.recipes import Launch, render
from autotune.secrets import Secrets
from autotune.sources import open_source
from autotune.sources.notes import CONTAINER
from autotune.trial.standalone import open_client, root_of

_STALL_S = 120.0  # longer than any step of the probes may take
_LOG_BYTES = 8 << 20  # a start fits in far less
_TICKS_PER_S = 100
_START_OF_A_LOG = re.compile(r"(?m)^(?=.*(?:non-default args: |server_args=))")
# $1 is the server's process. Its output may go to a file, as under sparkrun, and not to Docker's log.
_READ_ITS_FILE = f'for f in /proc/$1/fd/1 /proc/$1/fd/2; do [ -f "$f" ] && exec head -c {_LOG_BYTES} "$f"; done'


def check_server(
    server: str, *, host_name: str, api_key: str | None = None, model: str | None = None, on_step: OnStep
) -> Checkup:
    """Examine a running server. A container's own API key is used in place of `api_key`."""
    with open_host(host_name) as host:
        if server.startswith(CONTAINER):
            return _check_container(server, host, model, on_step)
        url = httpx.URL(root_of(server))
        is_on_the_host = url.host in ("localhost", "127.0.0.1", "0.0.0.0", "::1")
        with reaching(host, url) as near:
            client = open_client(near, api_key=api_key, model=model, stall_timeout_s=_STALL_S)
            known = _from_pages(run(read_pages(client)), str(client.model), host)
            return run(examine(client, known, host if is_on_the_host or not host.is_local else None, on_step=on_step))


@contextmanager
def reaching(host: Host, url: httpx.URL) -> Iterator[str]:
    """Yield a URL that leads from here to the one that is valid on the host."""
    if host.is_local or url.scheme == "https":
        yield str(url)
        return
    with host.reach(url.port or 80, url.host) as port:
        yield str(url.copy_with(host="127.0.0.1", port=port))


def _from_pages(pages: Mapping[str, str], model: str, host: Host) -> Evidence:
    """Return what a server's pages tell where its command is not known."""
    engine = engine_of(pages)
    nameless = Launch(engine.name, "sparkrun", None, ())
    boot = engine.read_boot(nameless, seconds=0.0, log="", pages=pages)
    # What is read from flags would be the defaults here, and vLLM's pages do not give its seats.
    boot = replace(boot, no_effect={}, seats=None if engine.name == "vllm" else boot.seats)
    evidence = Evidence(engine, pages=pages, boot=boot)
    weights = _weights_named(engine, pages, model)
    return replace(evidence, facts=model_facts(host, replace(nameless, model=weights))) if weights else evidence


def _weights_named(engine: Engine, pages: Mapping[str, str], model: str) -> str | None:
    """Return the hub id or path that the server says it loaded. The name that it serves under may be any."""
    described = [json_object(pages.get(path)) or {} for path in engine.info_paths]
    names = [page.get("model_path") for page in described]
    names += [entry.get("root") for entry in listed_models(pages.get("/v1/models", "")) if entry["id"] == model]
    return next((name for name in names if isinstance(name, str) and name.isprintable()), None)


def _check_container(reference: str, host: Host, model: str | None, on_step: OnStep) -> Checkup:
    source, lifted = open_source(reference, host=host.name)
    launch, secrets = render(source, cluster=True), Secrets(lifted)
    engine = engine_for(launch.engine)
    with closing(Dockerd(host)) as dockerd:
        container = find_container(dockerd, reference.removeprefix(CONTAINER).strip())
        bound_to = engine.arguments(launch).text("--host") or ""
        address = container and container.is_running and reached_at(container, bound_to, engine.port_of(launch))
        if not container or not address:
            raise AutotuneError(f"{reference} is not running, or has no address. Start it as you usually do.")
        log = secrets.scrub(_log_of(container))
    api_key = secrets.reveal(engine.api_key(launch) or "") or None
    with reaching(host, httpx.URL(scheme="http", host=address[0], port=address[1])) as url:
        client = open_client(url, api_key=api_key, model=model, stall_timeout_s=_STALL_S)
        known = run(evidence_of(client, launch, model_facts(host, launch), log))
        return run(examine(client, known, host, on_step=on_step))


def _log_of(container: OwnersContainer) -> str:
    """Return the log of the server that runs now, from its start. It is empty if it went to a terminal."""
    since = datetime.fromisoformat(container.attrs["State"]["StartedAt"]).timestamp()
    data = bytearray()
    with container.dockerd.client() as docker:
        for server in container.servers:
            since += (server.started - container.processes[0].started) / _TICKS_PER_S
            command = ["sh", "-c", _READ_ITS_FILE, "sh", str(server.pid)]
            reading = docker.api.exec_create(container.id, command, stderr=False, user=server.user)
            data += docker.api.exec_start(reading["Id"])
        if not data and container.host_config["LogConfig"]["Type"] != "none":
            with closing(docker.api.logs(container.id, since=since - 1, stream=True, follow=False)) as chunks:
                while len(data) < _LOG_BYTES and (chunk := next(chunks, b"")):
                    data += chunk
    return _START_OF_A_LOG.split(data.decode(errors="replace"))[-1]
