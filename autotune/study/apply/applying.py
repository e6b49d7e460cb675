"""`study apply`: choose the trial, show the change, swap the containers, and test the new server."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import httpx

from autotune.analysis.conclusions import conclude
from autotune.analysis.evidence import failed_checks
from autotune.analysis.findings import Findings
from autotune.containers import pausing, swap
from autotune.containers.clusters import nodes_of
from autotune.containers.containers import OwnersContainer, find_container, no_such_container, open_docker
from autotune.containers.managers import dependants, manager_of
from autotune.containers.replacement import copy_key_files
from autotune.doctor.server import reaching
from autotune.engines import engine_for
from autotune.errors import AutotuneError, HostUnavailable, InputError
from autotune.hosts.context import HostContext
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.locking import host_lock
from autotune.launch import Launch
from autotune.launchers.docker.steps import LogFollower
from autotune.launchers.failures import diagnose
from autotune.launchers.log import Log
from autotune.quality.checks import has_vision
from autotune.records import Check, LaunchOptions, Study, Trial
from autotune.report.next_steps import how_to_settle
from autotune.report.verdict import export_comment
from autotune.secrets import Secrets
from autotune.sources.changes import differences
from autotune.sources.notes import CONTAINER
from autotune.store import StoredStudy
from autotune.study.apply import history
from autotune.study.apply.current import Current
from autotune.study.deadline import interrupted_by
from autotune.study.export import cautions, export_study, launch_as_tried, usable_trial
from autotune.study.machine import host_of
from autotune.trial.http_probes import HttpProbes

BOOT_LIMIT_S = 1800.0
_BOOTS_WAITED = 3  # times the trial's own boot, since the new container may have to compile its kernels

Say = Callable[[str], None]
Confirm = Callable[[str], None]  # it is given a question, and raises InputError unless the owner agrees


class Managed(InputError):
    """Another program manages the container. `export` is what the owner carries over to that program's file."""

    def __init__(self, message: str, export: str) -> None:
        super().__init__(message)
        self.export = export


def apply(stored: StoredStudy, number: int | None, *, confirm: Confirm, say: Say) -> None:
    """Replace the study's container with one that runs the trial of this number, or else the verdict's."""
    if stored.live_workers():
        raise InputError(f"Study {stored.name} is running. Wait for it, or run `autotune study stop {stored.name}`.")
    study = stored.load()
    name, host = _container_of(study)
    findings = conclude(study)
    trial = _chosen(study, findings, number)
    tuned = launch_as_tried(study, trial)
    with locked_docker(host, name, say) as dockerd:
        current = Current(study, _replaceable(dockerd, name, study, trial))
        current.refuse_if_changed()
        if current.runs(tuned):
            say(f"{current.container} already runs the settings of trial {trial.number}. Nothing was changed.")
            return
        _refuse_if_unsafe(study, current, tuned)
        settings = current.settings_for(tuned)
        say("\n".join([export_comment(study, trial.number), *_change_lines(current, tuned)]))
        for caution in cautions(study, findings, trial):
            say(f"Warning: {caution}")
        confirm(f"Replace {current.container}? It serves nothing until the new server has started.")
        if swap.look_again(current.container) is None:
            raise InputError(f"{current.container} was stopped or replaced meanwhile. Run the command again.")

        old = current.container
        policy, removes_itself = old.host_config["RestartPolicy"], bool(old.host_config.get("AutoRemove"))
        new = swap.copy_of(old, name, settings, removes_itself=removes_itself)
        if "Image" in settings and current.launch.own_files:
            copy_key_files(dockerd, current.launch.own_files, new.id)
        kept_as = history.name_to_keep(name, "before")
        command, listening = history.command_of(new), _listening(current.launch)
        history.save(history.Applied(study.name, host, name, kept_as, command, policy, removes_itself, *listening))
        incoming = swap.Incoming(new, policy, is_a_copy=True)
        with swap.swapped(old, incoming, kept_as=kept_as, watch=interrupted_by, say=say):
            say(f"Starting {old} with the settings of trial {trial.number}, and waiting for /health.")
            address, port = _verify(study, trial, new, current.secrets, stored.folder / "apply.log", say)
    say(f"{old} serves trial {trial.number} at {address}:{port}. The earlier container is kept, stopped, as {kept_as}.")
    say(f"`autotune study apply {study.name} --undo` brings it back.")


@contextmanager
def locked_docker(host: str, name: str, say: Say) -> Iterator[Dockerd]:
    """Yield the host's Docker, with no study running there and no swap of the container `name` under way."""
    with open_docker(host) as dockerd, host_lock(HostContext(dockerd.host, LaunchOptions(), Secrets()), "apply"):
        swap.finish_interrupted(dockerd, name, say)
        yield dockerd


def _container_of(study: Study) -> tuple[str, str]:
    """Return the name of the container that the study was made from, and its host."""
    origin = study.source_of(study.baseline).origin
    if study.is_comparison or not origin.startswith(CONTAINER):
        raise InputError(
            f"Study {study.name} was not made from one running container, so there is none to replace. "
            f"`autotune study export {study.name}` gives your file back with the winning settings."
        )
    if (host := host_of(study, study.launch.hosts[0])) is None:
        raise InputError(f"The container of {study.name} is on the machine where the study began. Apply it there.")
    return origin.removeprefix(CONTAINER), host


def _chosen(study: Study, findings: Findings, number: int | None) -> Trial:
    verdict = findings.verdict
    if number is not None:
        return usable_trial(study, number)
    if verdict is None:
        raise InputError(f"Study {study.name} has measured no trial. `autotune study show {study.name}` says why.")
    if verdict.kind != "better":
        settling = how_to_settle(study, verdict)
        advice = settling.in_words if settling else f"`autotune study show {study.name}` says why."
        raise InputError(
            f"The verdict of {study.name} is `{verdict.kind}`, and not `better`, so nothing was changed. "
            f"{advice} To serve a trial all the same, add --trial N."
        )
    return usable_trial(study, verdict.trial)


def _replaceable(dockerd: Dockerd, name: str, study: Study, trial: Trial) -> OwnersContainer:
    container = find_container(dockerd, name)
    if container is None:
        raise InputError(f"Study {study.name}: {no_such_container(dockerd, name)}")
    if manager := manager_of(container):
        then = f", and then run:\n  {manager.command}" if manager.command else "."
        raise Managed(
            f"{manager.name} manages {container}, and would undo a change that it did not make, so nothing was "
            f"changed. Make the changes at the head of this export in {manager.file}{then}",
            export_study(study, trial=trial.number).text,
        )
    if launch_as_tried(study, trial).nodes > 1 or nodes_of(container) > 1:
        raise Managed(
            f"{container} is one node of a cluster, and only its own launcher can start them all, so nothing was "
            "changed. Make the changes at the head of this export in your recipe or script, and launch it again.",
            export_study(study, trial=trial.number).text,
        )
    if not container.is_running:
        raise InputError(f"{container} is not running. Start it as you usually do, and run the command again.")
    return container


def _refuse_if_unsafe(study: Study, current: Current, tuned: Launch) -> None:
    container = current.container
    if pausing.health_status(container, *_listening(current.launch)) != 200:
        raise InputError(
            f"{container} does not answer at /health, so a new server in its place could not be tested either. "
            "If it is still starting, run the command again later."
        )
    obstacle = pausing.obstacle_to_restoring(container)
    if sharers := dependants(container):
        obstacle = f"the container {sharers[0]} uses its network, and would be cut off"
    if not current.is_own_command and (others := pausing.companions(container)):
        obstacle = f"the new container would run the server alone, without {others[0].argv[0].rpartition('/')[2]}"
    if study.launch.untrusted and current.changes_image(tuned):
        obstacle = f"{tuned.image} was tried with --untrusted, and would get the container's mounts and secrets"
    if obstacle:
        raise InputError(
            f"{container} cannot be replaced safely: {obstacle}. Nothing was changed. "
            f"`autotune study export {study.name}` lists what to change in your own launch script."
        )


def _change_lines(current: Current, tuned: Launch) -> Iterator[str]:
    own_image = current.container.config["Image"]
    after = tuned if current.changes_image(tuned) else replace(tuned, image=own_image)
    yield f"The change to {current.container}:"
    yield from differences(replace(current.launch, image=own_image), after)
    if not current.is_own_command:
        yield "The server becomes the container's own command, so `docker start` starts it and `docker logs` shows it."


def _listening(launch: Launch) -> tuple[str, int]:
    engine = engine_for(launch.engine)
    return engine.arguments(launch).text("--host") or "", engine.port_of(launch)


def _verify(
    study: Study, trial: Trial, container: OwnersContainer, secrets: Secrets, log_path: Path, say: Say
) -> tuple[str, int]:
    """Wait for the new server, and run the checks. Return where it answers, or raise with the cause of its failure."""
    tuned = launch_as_tried(study, trial)
    boot_s = trial.boot.seconds if trial.boot else 0.0
    limit_s = max(study.launch.boot_timeout_s or BOOT_LIMIT_S, _BOOTS_WAITED * boot_s)
    with closing(Log(log_path, secrets.scrub)) as log:
        # It is followed from the start, since a container with --rm takes its log with it.
        follower = LogFollower(container.dockerd, container.id, log.feed)
        follower.keep_following()
        try:
            address, port = swap.wait_until_healthy(container, *_listening(tuned), within_s=limit_s)
            say("Running the checks.")
            with reaching(container.dockerd.host, httpx.URL(scheme="http", host=address, port=port)) as url:
                failed = _failed_checks(study, trial, url, secrets)
            swap.still_running(container)
        except HostUnavailable:
            raise
        except AutotuneError as error:
            follower.finish(ended=True)
            lines = "".join(f"\n  {line}" for line in diagnose(log.text()).lines)
            raise AutotuneError(
                f"Trial {trial.number} was not applied. {secrets.scrub(str(error))} Its log is {log_path}.{lines}"
            ) from None
        finally:
            follower.finish(ended=False)
    if failed:
        lines = "".join(f"\n  {check.name}: {check.detail}" for check in failed)
        raise AutotuneError(f"Trial {trial.number} was not applied. It failed checks that the reference passed:{lines}")
    return address, port


def _failed_checks(study: Study, trial: Trial, url: str, secrets: Secrets) -> list[Check]:
    tuned, reference = launch_as_tried(study, trial), study.reference or trial
    engine = engine_for(tuned.engine)
    speculation = engine.speculation(tuned)
    probes = HttpProbes(
        url,
        study.probes,
        api_key=secrets.reveal(engine.api_key(tuned) or "") or None,
        engine=tuned.engine,
        has_draft_model=bool(speculation and speculation.has_draft_model),
        speculates=speculation is not None,
        has_vision=has_vision(study),
        reference_checks=reference.checks,
        context_tokens=trial.boot.context_tokens if trial.boot else None,
        scrub=secrets.scrub,
    )
    return failed_checks(replace(trial, checks=probes.checks()), reference)
