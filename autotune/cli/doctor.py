"""`autotune doctor`."""

from dataclasses import asdict

import typer

from autotune.cli.flags import Json, with_options
from autotune.cli.output import print_json, say
from autotune.records import LOCAL
from autotune.study.options import Options


@with_options
def doctor(as_json: Json = False, *, options: Options) -> None:
    """Check Docker, CPU, GPU, memory, disk and SSH, and name the fixes."""
    from autotune.hosts.doctor import doctor as examine

    findings = [(host, finding) for host in options.hosts or (LOCAL,) for finding in examine(host)]
    if as_json:
        print_json({"checks": [{"host": host, **asdict(finding)} for host, finding in findings]})
    else:
        for host, finding in findings:
            say(f"{finding.status:5} {f'{host}: ' if options.hosts else ''}{finding.name}: {finding.detail}")
            if finding.fix:
                say(f"      Fix: {finding.fix}")
    if any(finding.status == "fail" for _, finding in findings):
        raise typer.Exit(1)
