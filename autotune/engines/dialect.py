"""One version of an engine: which spellings it takes, by its own answer. Without an answer it takes everything."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from autotune.engines.arguments import Arguments, Syntax
from autotune.engines.values import gist
from autotune.records import Usage
from autotune.space import Value

# Every trial is given this flag. An answer that lacks it was cut short, so a flag's absence from it says nothing.
_ALWAYS_LISTED = "--port"


class Dialect:
    """Holds a command against the flags and choices that its program listed."""

    def __init__(self, syntax: Syntax, usage: Usage) -> None:
        self._syntax, self.usage = syntax, usage

    def takes(self, spelling: str) -> bool:
        return _ALWAYS_LISTED not in self.usage.flags or self._listed(spelling) is not None

    def choices(self, spelling: str) -> tuple[str, ...]:
        """Empty where any value may do."""
        return self.usage.flags.get(self._listed(spelling) or "", ())

    def allows(self, spelling: str, value: str) -> bool:
        choices = {_folded(choice) for choice in self.choices(spelling)}
        # What the shell fills in is not known here, and llama.cpp takes several choices with commas between them.
        return not choices or "$" in value or all(_folded(part) in choices for part in value.split(","))

    def default(self, spelling: str) -> str | None:
        flag = self._syntax.resolve(spelling)
        return next((text for name, text in self.usage.defaults.items() if self._syntax.resolve(name) == flag), None)

    def refusals(self, arguments: Arguments) -> Iterator[str]:
        for spelling, values in arguments.flags:
            if not self.takes(spelling):
                yield f"it has no flag {spelling}"
            elif values and not self._syntax.resolve(spelling).key and not self.allows(spelling, values[0]):
                yield f"its {spelling} has no choice {values[0]}"

    def respell(self, arguments: Arguments, meaning: Callable[[str, str], Value]) -> None:
        """Replace each spelling or value that would be refused by a listed one that means the same."""
        for spelling, values in arguments.flags if self.usage.flags else ():
            name, words = spelling, values
            if not self.takes(spelling):
                flag = self._syntax.resolve(spelling)
                name = next((other for other in self.usage.flags if self._syntax.resolve(other) == flag), spelling)
            if len(values) == 1 and not self.allows(name, values[0]):
                wanted = meaning(name, values[0])
                alike = [
                    choice for choice in self.choices(name) if choice != "auto" and meaning(name, choice) == wanted
                ]
                words = tuple(alike[:1]) or values
            if (name, words) != (spelling, values):
                arguments.respell(spelling, name, words)

    def _listed(self, spelling: str) -> str | None:
        """The entry of the answer by which the program's parser would take this spelling."""
        name = spelling.partition(".")[0] if self._syntax.dotted else spelling
        name = name.replace("_", "-")
        names = [spelling, name]
        if name in self._syntax.attached:  # the parser rewrites these itself
            names.append(self._syntax.resolve(name).name)
        if self._syntax.pairs_disable and name.startswith(("--no-enable-", "--no-disable-")):  # taken, but not shown
            names.append(name.replace("--no-", "--", 1))
        if self._syntax.prefixes and name.startswith("--") and name not in self._syntax.known:
            longer = [flag for flag in self.usage.flags if flag.startswith(name)]
            names += longer if len(set(map(self._syntax.resolve, longer))) == 1 else []
        return next((flag for flag in names if flag in self.usage.flags), None)


def _folded(word: str) -> Value:
    """Several flags ignore case and the kind of dash, and no listed choice differs from another by those alone."""
    return gist(word.lower().replace("_", "-"))
