"""Before the clock starts: what is missing, fetching it, and pinning what names resolve to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from autotune.engines import engine_for
from autotune.errors import HostUnavailable, InputError, ServerDied
from autotune.hosts.agent import machine
from autotune.hosts.context import HostContext
from autotune.hosts.host import Host
from autotune.launch import Launch
from autotune.launchers.backend import Backend, Needs
from autotune.launchers.checkpoints import WeightsLocation, is_offline
from autotune.launchers.contents import change_between, copied_files
from autotune.launchers.docker import untrusted
from autotune.launchers.facts import latest_commit
from autotune.launchers.failures import diagnose
from autotune.records import Failure, LaunchOptions, Pins
from autotune.secrets import Secrets

_COMPLAINT_BYTES = 20_000


@contextmanager
def open_backend(context: HostContext) -> Iterator[Backend]:
    """Docker's SDK loads only for the launchers that use it."""
    kind: type[Backend]
    if context.options.launcher == "process":
        from autotune.launchers.process import ProcessBackend as kind
    elif context.options.launcher == "sparkrun":
        from autotune.launchers.sparkrun.backend import SparkrunBackend as kind
    else:
        from autotune.launchers.docker.backend import DockerBackend as kind
    with closing(kind(context)) as backend:
        yield backend


def missing(host: Host, launches: Iterable[Launch], options: LaunchOptions, secrets: Secrets) -> Needs:
    """Say what is absent, each with its fix, without booting or fetching anything."""
    try:
        with open_backend(HostContext(host, options, secrets)) as backend:
            needs = Preparation(backend).needs(launches)
    except HostUnavailable as error:
        return Needs([str(error)])
    return Needs(list(map(secrets.scrub, needs.faults)), list(map(secrets.scrub, needs.fetches)))


class Preparation:
    """Gets a host ready for a study's launches, and holds it to the same images, weights, mods and engine."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._context = backend, backend.context
        self._earlier = Pins()
        self._images: dict[str, str | None] = {}
        self._revisions: dict[str, str] = {}
        self._contents: dict[str, str] = {}
        self._settled: set[tuple[str, str | None]] = set()

    def needs(self, launches: Iterable[Launch]) -> Needs:
        needs = Needs()
        for launch in launches:
            needs.faults += self._refusals(launch)
            try:
                own = self._backend.needs(launch)
                needs.faults += own.faults or self._backend.differences(launch)
                needs.fetches += own.fetches
                needs.fetches += self._absent_weights(launch)
            except InputError as error:
                needs.faults.append(str(error))
            unset = [name for name in launch.secrets if not self._context.secrets.get(name)]
            if unset and not self._context.options.untrusted:
                needs.fetches += [
                    f"The recipe uses ${name}, which is not set. Export it if it is needed." for name in unset
                ]
        return needs

    def check(self, launches: Sequence[Launch]) -> None:
        if faults := self.needs(launches).faults:
            raise InputError(self._context.secrets.scrub(" ".join(dict.fromkeys(faults))))
        for name in {name for launch in launches for name in launch.secrets if not self._context.secrets.get(name)}:
            self._context.say(f"The recipe uses ${name}, which is not set, so the server goes without it.")

    def pin(self, launches: Sequence[Launch], earlier: Pins | None) -> Pins:
        self._earlier = earlier or Pins()
        self._images, self._revisions, self._settled = {}, dict(self._earlier.revisions), set()
        self._pin_contents(launches)
        for launch in launches:
            self._settle(launch)
        if differences := [text for launch in launches for text in self._backend.differences(launch)]:
            raise InputError(" ".join(dict.fromkeys(differences)))  # from what has just been fetched
        account, gpu = self._context.host.account, self._context.host.gpu
        facts = {"hostname": account["hostname"], "architecture": account["architecture"]}
        facts |= {"gpu": gpu["name"], "driver": gpu["driver"]} if gpu else {}
        if (before := self._earlier.machine.get("driver")) not in (None, facts.get("driver")):
            raise InputError(
                f"This study was measured on GPU driver {before}, but {self._context.host} now has "
                f"{facts.get('driver', 'none that works')}, and trials on two drivers cannot be compared. "
                "Start a new study; with --from it begins with what this one learned."
            )
        images = {name: image_id for name, image_id in self._images.items() if image_id}
        return Pins({**self._earlier.images, **images}, dict(self._revisions), facts, self._contents)

    def _pin_contents(self, launches: Sequence[Launch]) -> None:
        # Launches differ mostly in their flags, and an engine takes a second to read.
        distinct = {
            (one.shell_before, one.argv[0], one.env.get("PATH"), one.mods, one.pre_exec): one
            for one in reversed(launches)
        }
        now: dict[str, str] = {}
        for launch in distinct.values():
            now |= self._backend.contents(launch)
        if change := change_between(self._earlier.contents, now):
            raise InputError(change)
        self._contents = {**self._earlier.contents, **now}

    def pinned(self, launch: Launch) -> Launch:
        """`launch` with its image's id. An image or a model that `pin` has not seen is settled now."""
        if change := change_between(self._contents, copied_files(launch)):  # mods are copied anew for each boot
            raise HostUnavailable(change)
        try:
            if refusals := self._refusals(launch):
                raise InputError(" ".join(refusals))
            self._settle(launch)
        except InputError as error:
            raise ServerDied(Failure(self._context.secrets.scrub(str(error)))) from None
        return replace(launch, image=self._images.get(launch.image or "") or launch.image)

    def revisions(self, launch: Launch) -> dict[str, str]:
        """The commit of each model that the server might not load by itself.

        Naming one changes the keys of vLLM's compile cache and kernel tuning, so it is done only where it is needed.
        """
        commits = {}
        for location in self._backend.locations(launch):
            commit = self._revisions.get(_pin_name(location))
            if commit and commit != self._commit_it_would_load(launch, location):
                commits[location.weights.name] = commit
        return commits

    def _commit_it_would_load(self, launch: Launch, location: WeightsLocation) -> str | None:
        """None if that is not certain."""
        if location.weights.revision or not location.repository:
            return None
        if not self._backend.keeps_offline(launch):
            return latest_commit(location.repository)
        return (self._context.host.call(machine.read, f"{location.host_path}/refs/main") or "").strip()

    def _refusals(self, launch: Launch) -> list[str]:
        options = self._context.options
        found = untrusted.refusals(launch, options) if options.untrusted else []
        found += engine_for(launch.engine).obstacles(launch)
        if launch.nodes > 1 and options.launcher != "sparkrun":
            found.append(f"The recipe needs {launch.nodes} nodes. Use --launcher sparkrun, with a --host for each.")
        return found

    def _absent_weights(self, launch: Launch) -> Iterator[str]:
        host = self._context.host
        for location in self._backend.locations(launch):
            if location.host_path and not location.is_whole(location.find(host)):
                if location.repository:
                    yield f"The model {location.weights.name} is not in the cache of {host}; `study start` fetches it."
                else:
                    yield f"The weights {location.host_path} are not on {host}. Put them there, or correct the recipe."

    def _settle(self, launch: Launch) -> None:
        if launch.image and launch.image not in self._images:
            self._images[launch.image] = self._backend.pin_image(launch.image, self._earlier.images)
        pinned = replace(launch, image=self._images.get(launch.image or "") or launch.image)
        for location in self._backend.locations(pinned):
            key = (_pin_name(location), location.host_path)
            if location.repository and location.host_path and key not in self._settled:
                self._settle_weights(pinned, location)
                self._settled.add(key)

    def _settle_weights(self, launch: Launch, location: WeightsLocation) -> None:
        """A failed fetch stops nothing: the server may have the weights some other way, and says so if it has not."""
        host, name = self._context.host, location.weights.name
        revision = self._revisions.get(_pin_name(location)) or location.weights.revision
        found = location.find(host, revision)
        if not location.is_whole(found) and not is_offline():
            self._context.say(f"Fetching {name} on {host}.")
            output = bytearray()

            def keep(data: bytes) -> None:
                output[:] = (output + data)[-_COMPLAINT_BYTES:]

            if not self._backend.fetch(launch, location, found["revision"] if found else revision, keep):
                cause = diagnose(output.decode(errors="replace").replace("\r", "\n")).cause or "no reason given"
                self._context.say(
                    f"Could not fetch {name} ({cause}). If the server needs it, run `hf download` on {host}."
                )
            found = location.find(host, revision)
        if found and found["revision"]:
            self._revisions[_pin_name(location)] = found["revision"]


def _pin_name(location: WeightsLocation) -> str:
    """Recipes that are being compared may ask for one model at two revisions."""
    weights = location.weights
    return f"{weights.name}@{weights.revision}" if weights.revision else weights.name
