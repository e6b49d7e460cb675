"""What a file takes from around it: other files and the user's variables, kept so that it renders without them."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from autotune.files import read_text
from autotune.recipes.read.secret_references import SecretRemover
from autotune.secrets import is_secret_name

_VARIABLE = "$"  # leads the name under which a variable is kept; a file is kept under its path
ANSWER = "compose config"  # the name under which Compose's own reading is kept


class Companions:
    """Answers from what is `kept`. Given a folder, it first looks on this machine, and keeps what it finds there."""

    def __init__(
        self, kept: Mapping[str, str], folder: Path | None = None, remover: SecretRemover | None = None
    ) -> None:
        self.kept = dict(kept)
        self._folder, self._remover = folder, remover or SecretRemover()

    @property
    def is_looking(self) -> bool:
        return self._folder is not None

    def _path(self, name: str) -> Path | None:
        if self._folder is None:
            return None
        places = (folder / os.path.expanduser(name) for folder in (self._folder, Path.cwd()))  # noqa: PTH111
        return next((path for path in places if os.path.isfile(path)), None)  # noqa: PTH113  (Path's forms can raise)

    def exists(self, name: str) -> bool:
        if self._path(name):
            self.kept.setdefault(name, "")
        return name in self.kept

    def file(self, name: str, part: Callable[[str], str] = str) -> str | None:
        """The text of a file, or None if it is missing. Only `part` of the text is kept, without its secrets."""
        if not self.kept.get(name) and (path := self._path(name)):
            self.kept[name] = self.without_secrets(part(read_text(path)))
        return self.kept.get(name)

    def variable(self, name: str) -> str | None:
        """A variable of the user's environment. A secret that is set gives `${NAME}`."""
        if self.is_looking and is_secret_name(name) and (os.environ.get(name) or name in self._remover.values):
            self.kept[_VARIABLE + name] = f"${{{name}}}"
        elif self.is_looking and name in os.environ and not is_secret_name(name):
            self.kept[_VARIABLE + name] = self._remover.value_of(name, os.environ[name])
        return self.kept.get(_VARIABLE + name)

    def forget_variables(self, *, but: Collection[str]) -> None:
        for name in [name for name in self.kept if name.startswith(_VARIABLE)]:
            if name.removeprefix(_VARIABLE) not in but:
                del self.kept[name]

    def without_secrets(self, text: str, *, is_yaml: bool = False) -> str:
        return self._remover.remove(text, is_yaml=is_yaml)


def files_in(kept: Mapping[str, str]) -> list[str]:
    return [name for name in kept if not name.startswith((_VARIABLE, ANSWER))]


def variables_in(kept: Mapping[str, str]) -> list[str]:
    """The variables, other than secrets, that were taken from the user's environment."""
    names = [name.removeprefix(_VARIABLE) for name in kept if name.startswith(_VARIABLE)]
    return [name for name in names if not is_secret_name(name)]
