"""`autotune doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from autotune.cli.flags import Json, with_options
from autotune.cli.output import console, print_json, say
from autotune.cli.probe import Model, api_key_of_the_environment
from autotune.errors import InputError
from autotune.records import LOCAL
from autotune.study.options import Options


@with_options
def doctor(
    server: Annotated[
        str | None, typer.Argument(metavar="[SERVER]", help="A URL or container:NAME.", show_default=False)
    ] = None,
    model: Model = None,
    as_json: Json = False,
    *,
    options: Options,
) -> None:
    """Find what makes a running server slow or wrong, in about a minute.

    It restarts nothing. With no SERVER, it checks the host: Docker, CPU, GPU, memory, disk and SSH.
    """
    if server is None:
        _check_hosts(options, as_json)
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from autotune.doctor.server import check_server
    from autotune.doctor.summary import checkup_document, checkup_lines

    host, *others = options.hosts or (LOCAL,)
    if others:
        raise InputError("--host: a server is on one host. For a cluster, name the node that answers requests.")
    screen = console(stderr=True)
    columns = (BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as progress:
        task = progress.add_task("Reading the server's flags, log and counters", total=None)

        def on_step(subject: str, done: int, steps: int) -> None:
            progress.update(task, description=f"Probing {subject}", completed=done, total=steps)

        key = api_key_of_the_environment()
        checkup = check_server(server.strip(), host_name=host, api_key=key, model=model, on_step=on_step)
    if as_json:
        print_json(checkup_document(checkup))
    else:
        say("\n".join(checkup_lines(checkup)))


def _check_hosts(options: Options, as_json: bool) -> None:
    from autotune.hosts.doctor import doctor as examine

    checks = [(host, check) for host in options.hosts or (LOCAL,) for check in examine(host)]
    if as_json:
        print_json({"checks": [{"host": host, **asdict(check)} for host, check in checks]})
    else:
        for host, check in checks:
            say(f"{check.status:5} {f'{host}: ' if options.hosts else ''}{check.name}: {check.detail}")
            if check.fix:
                say(f"      Fix: {check.fix}")
    if any(check.status == "fail" for _, check in checks):
        raise typer.Exit(1)
