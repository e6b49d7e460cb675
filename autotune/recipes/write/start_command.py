"""The edits that make a `docker run`, or a server's command on the host, start another launch."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace

from autotune.launch import Launch
from autotune.recipes.read.server import ServerCommand
from autotune.recipes.read.start_command import StartCommand, implied_words
from autotune.recipes.text.shell import Word, hides_secret, quote
from autotune.recipes.text.spans import Edit, Filled, Piece
from autotune.recipes.write.word_edits import removal, runs, separator, word_edits


def start_edits(run: StartCommand, env: Mapping[str, str], launch: Launch) -> list[Edit]:
    """Edits to `run.filled.text`, whose server now has `env`. Only the words that differ are rewritten."""
    gap = separator(run.filled.text, run.words)
    changed = {name for name in {**env, **launch.env} if env.get(name) != launch.env.get(name)}
    if run.script and not run.passed:
        edits = [*_script_edits(run, run.script, launch, changed)]
    else:
        edits = _passed_edits(run, launch, gap) if run.passed else [*_argument_edits(run, launch, gap)]
    if run.image is None:
        return [*_host_env_edits(run, launch, changed), *edits]
    if launch.image not in (None, run.image.text):
        edits.append(_over(run.image, quote(str(launch.image))))
    return [*_env_edits(run, run.image, launch, changed, gap), *edits]


def _argument_edits(run: StartCommand, launch: Launch, gap: str) -> Iterator[Edit]:
    new = launch.argv[len(run.lead) :]
    if run.image and run.is_lead_implied and implied_words(launch.image or run.image.text, new) != run.lead:
        # Nothing says that the new image has the old one's entrypoint.
        yield Edit(run.image.start, run.image.start, f"--entrypoint {quote(launch.argv[0])} ")
        new = launch.argv[1:]
    skipped = len(run.lead) + len(run.arguments) - len(run.server.words)  # words such as `env X=1`
    yield from word_edits(
        run.filled.text,
        run.arguments[skipped:],
        new,
        lambda at, _: spelled(launch, new[at]),
        after=(run.image or run.words[0]).end,
        gap=gap,
        is_stale=hides_secret,
    )


def _passed_edits(run: StartCommand, launch: Launch, gap: str) -> list[Edit]:
    new = launch.argv[len(run.server.words) - len(run.passed) :]
    before = run.arguments[-len(run.passed) - 1]
    return word_edits(
        run.filled.text,
        run.passed,
        new,
        lambda at, _: spelled(launch, new[at]),
        after=before.end,
        gap=gap,
        is_stale=hides_secret,
    )


def _host_env_edits(run: StartCommand, launch: Launch, changed: set[str]) -> Iterator[Edit]:
    """A variable is changed where the command itself sets it, and else set before the command."""
    added = [name for name in launch.env if name in changed]
    for word in run.assignments:
        name = word.text.partition("=")[0]
        if name in launch.env and (name in changed or hides_secret(word)):
            yield _over(word, assignment(name, launch.env[name]))
        elif name in changed:
            following = next(each for each in (*run.wrappers, *run.words) if each.start > word.start)
            yield Edit(word.start, following.start, "")
        added = [each for each in added if each != name]
    first = (*run.wrappers, *run.words)[0].start
    yield Edit(first, first, "".join(f"{assignment(name, launch.env[name])} " for name in added))


def _over(word: Word, text: str) -> Edit:
    return Edit(word.start, word.end, text)


def spelled(launch: Launch, word: str) -> str:
    return launch.shell_words.get(word) or quote(word)


def server_edits(server: ServerCommand, launch: Launch, changed: set[str]) -> list[Edit]:
    """Return the edits to a shell script that make its server start `launch`, whose `changed` variables it gets."""
    gap = separator(server.text, server.words)
    edits = word_edits(
        server.text,
        server.words,
        launch.argv,
        lambda at, _: spelled(launch, launch.argv[at]),
        after=server.words[0].end,
        gap=gap,
    )
    for word in server.assignments:
        if (name := word.text.partition("=")[0]) in changed:  # `-e` gives the new value
            is_exported = re.search(r"\bexport [^;&\n]*\Z", server.text[: word.start])
            edits.append(_over(word, name) if is_exported else removal(server.text, [word]))
    return edits


def _script_edits(run: StartCommand, script: Word, launch: Launch, changed: set[str]) -> Iterator[Edit]:
    """Edits to the script of `bash -c`, made inside its quotes where it has just one pair."""
    server = run.server
    edits = server_edits(server, launch, changed)
    written = run.filled.text[script.start : script.end]
    if written[1:-1] == server.text and written[0] == "'":
        start = script.start + 1
        yield from (Edit(start + e.start, start + e.end, e.text.replace("'", "'\"'\"'")) for e in edits)
    elif edits:
        tokens = re.findall(r'\\[\n"\\$`]|\$\w+|.', written[1:-1], re.DOTALL)
        pieces = Filled(tuple(Piece(token, _between_double_quotes(token)) for token in tokens))
        if written[0] == '"' and pieces.text == server.text:
            escaped = [replace(edit, text=re.sub(r'(["$`]|\\(?!\n))', r"\\\1", edit.text)) for edit in edits]
            yield _over(script, f'"{pieces.edit(escaped)}"')
        else:
            yield _over(script, shlex.quote(Filled((Piece(server.text, server.text),)).edit(edits)))


def _between_double_quotes(token: str) -> str:
    if len(token) == 1:
        return token
    return token[1:].strip("\n") if token[0] == "\\" else f"${{{token[1:]}}}"


def _env_edits(run: StartCommand, image: Word, launch: Launch, changed: set[str], gap: str) -> Iterator[Edit]:
    stated = [option for option in run.options if option.name == "--env"]
    names = [str(option.value).partition("=")[0] for option in stated]
    gone: list[Word] = []
    for name, option in zip(names, stated, strict=True):
        word = option.words[-1]
        hides_reference = "${" in word.text and not word.expansions and any(s in word.text for s in launch.secrets)
        if name not in launch.env:
            gone += option.words if name in changed else ()
        elif name in changed or hides_reference:
            yield _over(word, word.text.removesuffix(str(option.value)) + assignment(name, launch.env[name]))
    yield from (removal(run.filled.text, words) for words in runs(run.words, gone))
    added = [assignment(name, value) for name, value in launch.env.items() if name in changed and name not in names]
    if run.script:  # the container's shell expands these
        added += [name for name in launch.secrets if name not in launch.env and name in run.script.text]
    places = [*run.words[: run.words.index(image)], *(option.words[-1] for option in stated)]
    anchor = [word for word in places if word not in gone][-1]
    if added:
        yield Edit(anchor.end, anchor.end, "".join(f"{gap}-e {each}" for each in added))


def assignment(name: str, value: str) -> str:
    return f"{quote(name)}={quote(value, every_reference=True)}"
