"""Forms whose file holds a command that no shell reads. Each turns it into a plain script, which `Script` reads."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile

from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes.formats.base import WAY_IN, Form
from autotune.recipes.formats.script import Script
from autotune.recipes.read.companions import Companions
from autotune.recipes.script.starts import program_at, why_unread
from autotune.recipes.text.shell import ASSIGNMENT, Word, commands, quote
from autotune.recipes.text.spans import Edit, Filled, apply
from autotune.recipes.write.word_edits import word_edits
from autotune.records import Source

_PART = re.compile(r"""'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|\\(?P<escaped>.)|[^\s'"\\]+""", re.DOTALL)
_SAFE = re.compile(r"[\w@%+=:,./${}-]+", re.ASCII)


@dataclass(frozen=True)
class PlainCommand:
    """A program's words, with its variables and its folder. Nothing in them is left to expand but secrets."""

    words: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None


class CommandForm(Form):
    """A form that gives its server as a `PlainCommand`."""

    def script(self, command: PlainCommand) -> Script:
        if not command.words or program_at(command.words) is None:
            raise self.refusal(self._why_unread(command.words))
        assigned = [f"{name}={quote(value)}" for name, value in command.env.items() if name.isidentifier()]
        line = " ".join([*assigned, *map(quote, command.words)])
        text = f"cd {quote(command.folder)}\n{line}\n" if command.folder else f"{line}\n"
        try:
            script = Script(Source(self.source.origin, text, self.source.folder, form="script"), {}, Companions({}))
            script.launch()
        except InputError as error:
            problem = re.sub(rf"^{re.escape(self.source.origin)}, line \d+[:,] ", "", str(error))
            raise self.refusal(problem.removesuffix(WAY_IN).strip()) from None
        return script

    def _why_unread(self, words: Sequence[str]) -> str:
        if not words:
            return "the server's command is empty. Write it there."
        script = next((word for word in words[:2] if word.endswith(".sh")), None)
        return f"it runs the script {script}. Give that file instead." if script else why_unread(words)

    def edited_command(self, command: PlainCommand, launch: Launch) -> PlainCommand:
        """The command that starts `launch`."""
        *_, last = commands(self.script(command).edited(launch).text)
        texts = [word.text for word in last.words]
        assigned = [*takewhile(ASSIGNMENT.match, texts)]
        env = {name: value for name, value in command.env.items() if not name.isidentifier()}
        env |= dict(text.split("=", 1) for text in assigned)
        return replace(command, words=tuple(texts[len(assigned) :]), env=env)


def split_words(text: str) -> list[Word]:
    """Words as quotes and backslashes alone divide them, with their places. Raises ValueError at an open quote."""
    words: list[Word] = []
    at = 0
    while at < len(text):
        if gap := re.compile(r"(?:\s|\\\n|\\\Z)+").match(text, at):
            at = gap.end()
            continue
        start, value = at, ""
        while not text.startswith("\\\n", at) and (part := _PART.match(text, at)):
            if part["double"] is not None:
                value += re.sub(r'\\(["\\])', r"\1", part["double"])
            else:
                value += next(each for each in (part["single"], part["escaped"], part[0]) if each is not None)
            at = part.end()
        if text[at : at + 1] in ("'", '"'):
            raise ValueError(f"a {text[at]} is never closed")
        words.append(Word(value, start, at))
    return words


def spell_word(word: str, like: str = "") -> str:
    """`word` as `split_words` must be given it, in the quotes of `like` if it has any."""
    if not like.startswith('"') and "'" not in word:
        return word if _SAFE.fullmatch(word) and not like.startswith("'") else f"'{word}'"
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def reworded(
    filled: Filled,
    words: Sequence[Word],
    new: Sequence[str],
    escape: Callable[[str], str],
    held: Callable[[str], str] = str,
) -> str:
    """The template of a command line that now splits into `words`, edited to split into `new`.

    `held` hides the characters of a new word that quotes cannot protect, for `escape` to spell.
    """
    text = filled.text
    gaps = [text[before.end : word.start] for before, word in pairwise(words)]
    breaks = [found[0] for gap in gaps if (found := re.search(r"( ?\\)?\n[ \t]*\Z", gap))]

    def spell(at: int, old: Word | None) -> str:
        return spell_word(held(new[at]), text[old.start : old.end] if old else "")

    edits = word_edits(text, words, new, spell, after=words[0].start if words else 0, gap=(breaks or [" "])[-1])
    edits = [_with_its_line(text, edit) for edit in edits]
    return filled.rewritten(apply(text, edits), escape)


def _with_its_line(text: str, edit: Edit) -> Edit:
    """Words that had a line to themselves take it with them."""
    is_whole_line = text[: edit.start].endswith("\n") and text[edit.end : edit.end + 1] in ("\n", "")
    return replace(edit, start=edit.start - 1) if is_whole_line and not edit.text else edit
