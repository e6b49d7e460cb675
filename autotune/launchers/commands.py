"""Runs one short command where a launch's server would run, such as the server's own `--help`."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.hosts.agent import machine
from autotune.hosts.context import HostContext
from autotune.hosts.host import Host
from autotune.hosts.job import new_name, pauses
from autotune.launch import Launch
from autotune.launchers.backend import Attempt, Backend, HookFailed
from autotune.launchers.interrupts import uninterrupted
from autotune.launchers.log import Log
from autotune.launchers.preparation import Preparation, open_backend
from autotune.records import LaunchOptions
from autotune.secrets import Secrets

_LIMIT_S = 180.0  # vLLM imports torch before it answers, which takes a minute from a cold disk


def ask(
    host: Host,
    launch: Launch,
    argv: Sequence[str],
    options: LaunchOptions,
    secrets: Secrets,
    say: Callable[[str], None] = lambda text: None,
) -> str:
    """All that `argv` prints when it runs in place of the server; "" if it cannot be run, or does not end.

    It has the server's image, variables and mods, since each can change the answer. A missing image is pulled.
    """
    implied = launch.argv[: launch.implied_words]
    command = replace(launch, argv=tuple(argv), shell_after="", post_exec=(), post_commands=(), nodes=1)
    if command.argv[: len(implied)] != implied:
        command = replace(command, implied_words=0, docker_flags=(*launch.docker_flags, ("--entrypoint", argv[0])))
    if options.launcher == "sparkrun":  # one container on the head is enough
        options = replace(options, launcher="docker")
    context = HostContext(host, options, secrets, study_uid="ask")
    try:
        if command.image:
            with open_backend(replace(context, tell=say)) as backend:
                backend.pin_image(command.image, {})
        with open_backend(context) as backend:  # in silence: the study's own boots give the same notes
            if Preparation(backend).needs([command]).faults:
                return ""
            return _output_of(backend, command)
    except (AutotuneError, HookFailed, TimeoutError):
        return ""  # the study's own preparation or first boot says what is wrong


def _output_of(backend: Backend, command: Launch) -> str:
    deadline = time.monotonic() + _LIMIT_S

    def check() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    context = backend.context
    with tempfile.TemporaryDirectory() as folder, closing(Log(Path(folder, "log"), context.secrets.scrub)) as log:
        port = context.host.call(machine.free_port)
        deployment = backend.deployment(Attempt(new_name("ask"), command, port, None, log, check))
        try:
            deployment.start()
            began = log.mark()  # what the mods printed is no part of the answer
            for pause in pauses():
                deployment.copy_log()
                if deployment.ending():
                    break
                check()
                time.sleep(pause)
            deployment.copy_log(to_the_end=True)
        finally:
            with uninterrupted():
                deployment.remove(0)
        log.end_line()
        return log.text(began)
