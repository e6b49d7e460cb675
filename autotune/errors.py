"""Every error that autotune raises on purpose. A message names the thing, what was found and the fix."""

from __future__ import annotations

from autotune.records import Failure


class AutotuneError(Exception):
    """The run failed."""

    exit_code = 1


class InputError(AutotuneError):
    """A file, an option or something that they name is wrong or missing; found before any boot."""

    exit_code = 2


class DamagedStudy(InputError):
    """Something without which a stored study means nothing cannot be read."""

    def __init__(self, name: str, what: str) -> None:
        super().__init__(
            f"Study {name!r} is damaged: {what} cannot be read from the database. "
            f"Restore the database from a backup, or remove the study with `autotune study delete {name}`."
        )


class DatabaseUnavailable(AutotuneError):
    """The study's database is out of reach, busy or full, and waiting may help."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. Finished trials are kept; once it works again, run `autotune study resume`.")
        self.problem = problem


class HostUnavailable(AutotuneError):
    """The machine is at fault, so this is never held against the settings, and waiting may help."""


class ServerFault(AutotuneError):
    """A probe lost the server: it hung, hung up or only gave errors. Its launcher decides whose fault that is."""


class ServerDied(AutotuneError):
    """The settings are at fault: the server did not boot, or did not survive its probes."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure
