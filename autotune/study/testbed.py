"""Implements the loop's `Testbed` on a real host, from its engine, launcher and probes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.analysis.revisions import at_revision
from autotune.hosts.host import Host, open_host
from autotune.launch import Launch
from autotune.launchers import Launcher, open_launcher
from autotune.records import Boot, HostReadings, Pins, Study, Trial
from autotune.secrets import Secrets
from autotune.spaces.apply import engine_in
from autotune.store.home import log_file, state_folder, study_folder
from autotune.study.machine import label_of
from autotune.study.setup import diagnosed, distinct_launches, launch_of
from autotune.trial.seams import Probes


@dataclass(frozen=True)
class _Server:
    """A ready server, as the trial loop sees it."""

    probes: Probes
    boot: Callable[[], Boot]
    readings: Callable[[], HostReadings]
    diagnose: Callable[[], Callable[[Study], Study]]


class HostTestbed:
    """One real host, ready to boot the settings of one study."""

    def __init__(self, study: Study, host: Host, launcher: Launcher, secrets: Secrets) -> None:
        self.host = label_of(study, host.name)
        self._study, self._machine, self._launcher, self._secrets = study, host, launcher, secrets

    def prepare(self) -> Pins:
        """Fetch what is missing, and hold the host to the image and weights on which the study began."""
        return self._launcher.prepare(distinct_launches(self._study), self._study.pins.get(self.host))

    def recover(self) -> str | None:
        self._launcher.clean_up()
        return self._machine.boot_id()

    def abort(self) -> None:
        """Remove the running server at once, from any thread."""
        self._launcher.abort()

    def describe(self, trial: Trial) -> Trial:
        launch = launch_of(self._study, trial.settings)
        return replace(
            trial, argv=launch.argv, env=launch.env, image=launch.image, host_boot_id=self._machine.boot_id()
        )

    @contextmanager
    def serve(self, study: Study, trial: Trial) -> Iterator[_Server]:
        from autotune.quality.checks import has_vision
        from autotune.trial.http_probes import HttpProbes

        launch, folder = launch_of(study, trial.settings), study_folder(study)
        engine = engine_in(launch.image, launch.engine, study.usages)
        launch = engine.with_reply_metrics(launch)
        if trial.fast_loader:
            launch = engine.with_fast_loader(launch, study.facts)
        speculation = engine.speculation(launch)
        reference = at_revision(study, trial.probe_revision).reference if trial.purpose != "reference" else None
        log = log_file(folder, trial.number)
        log.parent.mkdir(parents=True, exist_ok=True)
        with self._launcher.serve(launch, trial=trial.number, log=log) as served:
            probes = HttpProbes(
                served.url,
                study.probes,
                api_key=served.api_key,
                engine=launch.engine,
                has_draft_model=bool(speculation and speculation.has_draft_model),
                speculates=speculation is not None,
                has_vision=has_vision(study),
                reference_divergence=reference.divergence if reference else None,
                reference=reference.items if reference else (),
                reference_checks=reference.checks if reference else (),
                context_tokens=served.boot().context_tokens,
                transcripts=folder / "transcripts" / log.stem,
                scrub=self._secrets.scrub,
                on_streams=served.note_streams,
            )
            yield _Server(
                probes, served.boot, served.readings, lambda: self._diagnose(launch, served.url, served.api_key, log)
            )

    def _diagnose(self, launch: Launch, url: str, api_key: str | None, log: Path) -> Callable[[Study], Study]:
        from autotune.client.http import Client, run
        from autotune.doctor.checkup import evidence_of, examine

        client = Client(url, api_key=api_key, model=None, stall_timeout_s=self._study.probes.stall_timeout_s)
        known = run(evidence_of(client, launch, self._study.facts, log.read_text(errors="replace")))
        # The checks have already sent requests that overlap.
        evidence = run(examine(client, known, self._machine, may_overlap=False)).evidence
        return lambda study: diagnosed(study, evidence)


@contextmanager
def open_testbeds(study: Study, secrets: Secrets, say: Callable[[str], None]) -> Iterator[list[HostTestbed]]:
    """Open a testbed for each host that runs trials of its own, and hold that host's lock."""
    options = study.launch
    with ExitStack() as stack:
        testbeds = []
        for name in options.heads:
            host = stack.enter_context(open_host(name))
            launcher = open_launcher(
                host,
                options,
                study_uid=study.uid,
                study_name=study.name,
                state_dir=state_folder(study),
                secrets=secrets,
                say=say,
            )
            testbeds.append(HostTestbed(study, host, stack.enter_context(launcher), secrets))
        yield testbeds
