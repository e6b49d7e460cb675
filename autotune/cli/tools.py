"""Commands that need no study."""

import os
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import flags
from autotune.cli.flags import Json, with_flags
from autotune.cli.output import console, print_json, say, tell, wrote
from autotune.cli.results import Output
from autotune.errors import AutotuneError
from autotune.records import LOCAL

if TYPE_CHECKING:
    from autotune.study.options import Options

_KEY_VARIABLES = ("AUTOTUNE_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"autotune {metadata.version('spark-autotune')}")
        raise typer.Exit


def version(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@with_flags(("host",))
def doctor(as_json: Json = False, *, options: "Options") -> None:
    """Check Docker, GPU, memory, disk and SSH, and say how to fix what is wrong."""
    from autotune import launchers

    findings = [(host, finding) for host in options.hosts or (LOCAL,) for finding in launchers.doctor(host)]
    if as_json:
        print_json({"checks": [{"host": host, **asdict(finding)} for host, finding in findings]})
    else:
        for host, finding in findings:
            say(f"{finding.status:5} {f'{host}: ' if options.hosts else ''}{finding.name}: {finding.detail}")
            if finding.fix:
                say(f"      Fix: {finding.fix}")
    if any(finding.status == "fail" for _, finding in findings):
        raise typer.Exit(1)


@with_flags(flags.PROBE)
def probe(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Which model, if it serves several.")] = None,
    as_json: Json = False,
    *,
    options: "Options",
) -> None:
    """Measure speed, checks and quality of any running OpenAI-compatible server.

    Its API key is read from AUTOTUNE_API_KEY, OPENAI_API_KEY or VLLM_API_KEY.
    """
    from autotune.probes import probe_server
    from autotune.report.documents import probe_document
    from autotune.report.terminal import show_probe

    api_key = next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None)
    result = probe_server(url, options.probe_options(), api_key=api_key, model=model, say=tell)
    if as_json:
        print_json(probe_document(result))
    else:
        show_probe(console(), result)
    if not any(speed.decode_tps for speed in result.speeds):
        reasons = "; ".join(dict.fromkeys(error for speed in result.speeds for error in speed.errors))
        raise AutotuneError(f"No speed could be measured: {reasons or 'no reply could be timed'}.")


@with_flags(("set",))
def render(
    recipe: Annotated[str, typer.Argument(help="A path, an https URL or @registry/name.")],
    output: Output = None,
    as_json: Json = False,
    *,
    options: "Options",
) -> None:
    """Print the command that a recipe would run; -o writes it as a recipe."""
    from autotune.study.export import save_recipe
    from autotune.study.rendering import command_lines, render_recipe

    rendered = render_recipe(recipe, options.set)
    launch = rendered.launch
    for note in launch.notes:
        tell(note)
    if output:
        written = rendered.as_recipe(output.absolute().parent)
        tell(wrote(output, save_recipe(written.text, output, [rendered.source])))
        for warning in written.warnings:
            tell(f"Warning: {warning}")
    if as_json:
        print_json({"engine": launch.engine, "image": launch.image, "argv": launch.argv, "env": dict(launch.env)})
    else:
        say(f"# {launch.engine}, in {launch.image or 'no container'}")
        for name, value in launch.env.items():
            say(f"export {name}={value if value == f'${{{name}}}' else shlex.quote(value)}")
        say(f"{launch.shell_before}{command_lines(launch)}{launch.shell_after}".rstrip())
