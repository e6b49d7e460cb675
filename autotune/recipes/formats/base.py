"""What every form of file offers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar

from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes.read.companions import Companions
from autotune.records import Source
from autotune.space import Value
from autotune.spelling import did_you_mean

WAY_IN = "Or start the server and give container:NAME."
# A word that names a file by where the server is started. A model's name, `org/model`, looks too alike to count.
RELATIVE_PATH = re.compile(r"(.*=)?(\.\.?/.*|[\w.-][\w./-]*\.(gguf|ya?ml|jinja|json))")


class Form(ABC):
    """One reading of a file, with the values that the user supplied for its variables.

    Making one raises only for a fault that no `--set` could mend; `launch` raises for the rest.
    """

    is_yaml: ClassVar[bool] = False
    holds_env: ClassVar[bool] = True  # False for a file of flags, which has no order among them either
    secret_advice: ClassVar[str] = "Export {names} in the shell that runs it."

    def __init__(self, source: Source, supplied: Mapping[str, Value], companions: Companions) -> None:
        self.source, self.supplied, self.companions = source, supplied, companions
        self.service = source.service

    @abstractmethod
    def launch(self) -> Launch:
        """What the file starts, on as many nodes as it says."""

    @abstractmethod
    def edited(self, launch: Launch) -> Source:
        """The file with the fewest changes that make it start `launch`, and that need no supplied value."""

    def placeholders(self) -> dict[str, Value]:
        """The variables that `--set` can fill, each with its own value, or None if it has none."""
        return {}

    def others(self) -> object:
        """What else the file starts. An edit must leave it as it is."""
        return None

    def with_text(self, text: str) -> Source:
        return replace(self.source, text=text)

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.source.origin}: {problem} {WAY_IN}")

    def choose(self, servers: Collection[str], names: Collection[str], kind: str) -> str:
        """The entry that --service names, or else the only one that is a server."""
        wanted, origin = self.source.service, self.source.origin
        listed = ", ".join(servers or names)
        if wanted is not None and wanted not in names:
            hint = did_you_mean(wanted, names)
            raise InputError(f"--service: {origin} has no {kind} {wanted!r}.{hint} Give one of {listed}.")
        if wanted is None and not names:
            raise InputError(f"{origin} has no {kind}. Add one, or give the file that has it.")
        if wanted is None and not servers and len(names) > 1:
            raise self.refusal(f"no {kind} runs a server that autotune knows. Name one with --service: {listed}.")
        if wanted is None and len(servers) > 1:
            raise InputError(f"{origin} holds {len(servers)} servers. Choose one with --service: {listed}.")
        self.service = wanted or next(iter(servers or names))
        return self.service
