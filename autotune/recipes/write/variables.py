"""Change a value where the file gives it, such as a variable's default, so that the file's variables stay in use.

Each place that spells the old value is tried, and kept only if the file then reads as before but for that one change.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from itertools import islice, zip_longest

from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes.read.rendering import form_of
from autotune.recipes.read.server import flag_name
from autotune.recipes.text.shell import quote
from autotune.recipes.write.word_edits import groups
from autotune.records import Source
from autotune.space import Value, spell

_MOST_TRIES = 40  # for one change; each reads the file again
_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|[^\s'"()\\;])+"""
_GAP = r"(?:[ \t]|\\\n)+"
_TOKEN = r"[\w./-]+|."

Reading = tuple[Launch, object]  # what the file starts, and what else it does


def with_values_in_place(
    source: Source, supplied: Mapping[str, Value], launch: Launch
) -> tuple[Source, Mapping[str, Value]]:
    """`source` with those of the changes to `launch` that can be made in place, and the values that it still needs."""
    if "$" not in source.text:
        return source, supplied
    own = form_of(source, {}).placeholders()
    for name, value in dict(supplied).items():
        rest = {other: each for other, each in supplied.items() if other != name}
        texts = _assigned_anew(source.text, name, own.get(name), value)
        if found := _first(source, rest, [source.text, *texts], _reading(source, supplied)):
            source, supplied = found, rest
    for wanted, texts_for in _changes(form_of(source, supplied).launch(), launch):
        if now := _reading(source, supplied):
            source = _first(source, supplied, texts_for(source.text), (_essence(wanted(now[0])), now[1])) or source
    return source, supplied


def _reading(source: Source, supplied: Mapping[str, Value]) -> Reading | None:
    try:
        form = form_of(source, supplied)
        return _essence(form.launch()), form.others()
    except InputError:
        return None


def _essence(launch: Launch) -> Launch:
    live = {word: "" for word in launch.argv if word in launch.shell_words}
    return replace(launch, model=None, notes=(), shell_words=live, container_command=None)


def _first(
    source: Source, supplied: Mapping[str, Value], texts: Iterable[str], wanted: Reading | None
) -> Source | None:
    candidates = (replace(source, text=text) for text in islice(texts, _MOST_TRIES))
    return next((each for each in candidates if wanted and _reading(each, supplied) == wanted), None)


def _changes(old: Launch, new: Launch) -> Iterator[tuple[Callable[[Launch], Launch], Callable[[str], Iterator[str]]]]:
    """Each difference: what it makes of a launch, and the texts that might give that."""
    was, now = ([list(argv[g.start : g.stop]) for g in groups(argv)] for argv in (old.argv, new.argv))
    names = [[flag_name(words[0]) for words in side] for side in (was, now)]
    for _, low, high, first, last in SequenceMatcher(None, names[0], names[1], autojunk=False).get_opcodes():
        for before, replacing in zip_longest(was[low:high], now[first:last]):
            after = replacing or []
            if before and before != after:
                yield partial(_with_words, before, after), partial(_respelled, before, after)
    for name, value in old.env.items():
        if new.env.get(name) != value:
            yield partial(_with_variable, name, new.env.get(name)), partial(_set_anew, name, value, new.env.get(name))
    if old.image and new.image and old.image != new.image:
        yield partial(replace, image=new.image), partial(_replaced, old.image, new.image)


def _with_words(before: list[str], after: list[str], launch: Launch) -> Launch:
    argv = list(launch.argv)
    at = next((at for at in range(len(argv)) if argv[at : at + len(before)] == before), len(argv))
    return replace(launch, argv=(*argv[:at], *after, *argv[at + len(before) :]))


def _with_variable(name: str, value: str | None, launch: Launch) -> Launch:
    env = {**launch.env, name: value}
    return replace(launch, env={key: each for key, each in env.items() if each is not None})


def _each(text: str, pattern: str, new: str) -> Iterator[str]:
    """`text` with one match replaced, for each match outside a comment."""
    for match in re.finditer(pattern, text):
        if not text[text.rfind("\n", 0, match.end() - 1) + 1 :].lstrip().startswith("#"):
            yield text[: match.start()] + new + text[match.end() :]


def _replaced(old: str, new: str, text: str) -> Iterator[str]:
    """The part that differs is replaced if it is one number or name, as in JSON; else the whole value."""
    differing = [pair for pair in zip_longest(*(re.findall(_TOKEN, each) for each in (old, new))) if pair[0] != pair[1]]
    pairs = [(old, new), (old.replace('"', '\\"'), new.replace('"', '\\"')), (quote(old), quote(new))]
    for was, now in dict.fromkeys([*differing[: len(differing) == 1], *pairs]):
        if was and now:
            yield from _each(text, rf"(?:(?<![\w./-])|(?<=:-)){re.escape(was)}(?![\w./-])", now)


def _respelled(before: Sequence[str], after: Sequence[str], text: str) -> Iterator[str]:
    differing = [(was, now) for was, now in zip(before, after, strict=False) if was != now]
    if len(before) == len(after) and len(differing) == 1:
        yield from _replaced(*differing[0], text)
    flag = re.escape(before[0].partition("=")[0]) + (f"=(?:{_WORD})" if "=" in before[0] else "")
    written = rf"""(?<![\w-])(["']?){flag}\1(?![\w=-])""" + (_GAP + _WORD) * (len(before) - 1)
    # Outside an array or a variable, the form's own editor keeps the layout better.
    for match in re.finditer(written, text):
        if re.search(r"""\w\+?=(\([^()]*|"[^"]*|'[^']*)\Z""", text[max(0, match.start() - 4000) : match.start()]):
            head, tail = text[: match.start()], text[match.end() :]
            if not after:
                head, tail = (head, tail.lstrip(" ")) if head[-1] in "(\"'" else (head.rstrip(" \t"), tail)
                head = head.removesuffix("\n") if tail.startswith("\n") else head
            yield head + " ".join(map(quote, after)) + tail


def _set_anew(name: str, old: str, new: str | None, text: str) -> Iterator[str]:
    if new is None:
        yield from _each(text, rf"(?m)^[ \t]*export {re.escape(name)}=(?:{_WORD})?[ \t]*\n", "")
    else:
        yield from _replaced(old, new, text)


def _assigned_anew(text: str, name: str, old: Value, new: Value) -> Iterator[str]:
    """The texts in which a line that names this variable has the new value for the old."""
    for line in re.finditer(rf"(?m)^.*(?<!\w){re.escape(name)}(=|:?[-=]|: ).*", text):
        changed = _replaced(spell(old), spell(new), line[0]) if old not in (None, "") else iter(())
        filled = _each(line[0], rf"""(?<={re.escape(name)}:-)(?=\}})|(?<={re.escape(name)}=")(?=")""", spell(new))
        yield from (text[: line.start()] + each + text[line.end() :] for each in (*changed, *filled))
