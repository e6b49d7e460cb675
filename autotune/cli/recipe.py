"""`autotune recipe render`."""

import shlex
from typing import Annotated

import typer

from autotune.cli.flags import Json, with_options
from autotune.cli.output import print_json, say, tell, wrote
from autotune.cli.results import Output
from autotune.study.options import Options


@with_options
def render(
    recipe: Annotated[str, typer.Argument(help="A file, an https URL, @registry/name, container:NAME or org/model.")],
    output: Output = None,
    as_json: Json = False,
    *,
    options: Options,
) -> None:
    """Print the command that a recipe would run; -o writes the file back with your changes."""
    from autotune.sources import notes_of
    from autotune.study.export import save_recipe
    from autotune.study.rendering import command_lines, render_recipe

    host = options.launch_options().hosts[0]
    rendered = render_recipe(recipe, options.set, host=host, service=options.service)
    launch = rendered.launch
    for note in (*notes_of(rendered.source), *launch.notes):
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
