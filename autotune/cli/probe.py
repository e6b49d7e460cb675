"""`autotune probe`."""

import os
import re
from typing import Annotated

import typer

from autotune.cells import describe_errors
from autotune.cli.flags import Json, with_options
from autotune.cli.output import console, print_json, tell
from autotune.errors import AutotuneError
from autotune.study.options import Options

_KEY_VARIABLES = ("AUTOTUNE_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY")
_ISSUED_BY_OPENAI = re.compile(r"sk-(proj|svcacct|admin)-|sk-.*T3BlbkFJ")

Model = Annotated[str | None, typer.Option(metavar="NAME", help="Which model, if it serves several.")]


def api_key_of_the_environment() -> str | None:
    """Return the server's key. One that OpenAI issued is for OpenAI, so it is sent only from AUTOTUNE_API_KEY."""
    for name in _KEY_VARIABLES:
        key = os.environ.get(name, "").strip()
        if key and not (name == "OPENAI_API_KEY" and _ISSUED_BY_OPENAI.match(key)):
            return key
    return None


@with_options
def probe(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")],
    model: Model = None,
    as_json: Json = False,
    *,
    options: Options,
) -> None:
    """Measure speed and quality of a running OpenAI-compatible server.

    Its API key is read from AUTOTUNE_API_KEY, OPENAI_API_KEY or VLLM_API_KEY.
    """
    from autotune.report.documents import probe_document
    from autotune.report.terminal import show_probe
    from autotune.trial.standalone import probe_server

    result = probe_server(url, options.probe_options(), api_key=api_key_of_the_environment(), model=model, say=tell)
    if as_json:
        print_json(probe_document(result))
    else:
        show_probe(console(), result)
    if not any(speed.decode_tps for speed in result.speeds):
        reasons = "; ".join(describe_errors(*result.speeds))
        raise AutotuneError(f"No speed could be measured: {reasons or 'no reply could be timed'}.")
