"""`autotune record`."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.output import say, tell


def record(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The recording. One that exists is added to.")
    ],
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, show_default=False, help="Default: any free one.")
    ] = 0,
    listen: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="Where to accept clients. 0.0.0.0 opens the server to other machines and containers.",
        ),
    ] = "127.0.0.1",
) -> None:
    """Record your own traffic, to tune on it with --workload FILE.

    Point your client at the address that this prints, work as usual, and end it with Ctrl-C.
    """
    from autotune.traffic import recorder

    recorder.record(url, output, listen=listen, port=port, say=say, tell=tell)
