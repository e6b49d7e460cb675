"""Write a launch as a docker command: the user's own with a few words changed, or a new one for a recipe."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from autotune.errors import InputError
from autotune.recipes.launch import Copy, Launch
from autotune.recipes.read.snippet import DockerCommand, Snippet, implied_words
from autotune.recipes.text.shell import Word, for_double_quotes, quote
from autotune.recipes.text.spans import Edit, Filled, Piece
from autotune.recipes.write.word_edits import laid_out, removal, runs, separator, word_edits
from autotune.records import Source
from autotune.space import Value

_HUB_CACHE = "~/.cache/huggingface"
_COMMON = (("--rm", None), ("--gpus", "all"), ("--network", "host"))
# What each launcher gives a container, as far as the server depends on it. The image's own user runs it.
_STYLE_FLAGS: dict[str, tuple[tuple[str, str | None], ...]] = {
    "eugr": (
        ("--privileged", None),
        ("--ipc", "host"),
        ("--ulimit", "nofile=1048576:1048576"),
        *(("--volume", f"~/{cache}:/root/{cache}") for cache in (".cache/vllm", ".cache/flashinfer", ".triton")),
    ),
    "sparkrun": (
        ("--shm-size", "32gb"),
        ("--ulimit", "memlock=-1:-1"),
        ("--volume", f"{_HUB_CACHE}:/cache/huggingface"),
    ),
}
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_STAGE = "/mnt/recipe"


def edit_snippet(source: Source, launch: Launch, supplied: Mapping[str, Value]) -> str:
    """The snippet with only the words that differ rewritten."""
    run = Snippet(source, supplied).run
    text = run.filled.text
    gap = separator(text, run.words)
    edits = [] if launch.image in (None, run.image.text) else [_over(run.image, quote(str(launch.image)))]
    changed = {name for name in {**run.env, **launch.env} if run.env.get(name) != launch.env.get(name)}
    if run.script:
        edits += _script_edits(run, run.script, launch, changed)
    else:
        new = launch.argv[len(run.lead) :]
        if run.is_lead_implied and implied_words(launch.image or run.image.text, new) != run.lead:
            # Nothing says that the new image has the old one's entrypoint.
            edits.append(Edit(run.image.start, run.image.start, f"--entrypoint {quote(launch.argv[0])} "))
            new = launch.argv[1:]
        skipped = len(run.lead) + len(run.arguments) - len(run.server.words)  # words such as `env X=1`
        edits += word_edits(
            text,
            run.arguments[skipped:],
            new,
            lambda at, _: _spell(launch, new[at]),
            after=run.image.end,
            gap=gap,
            is_stale=lambda word: "${" in word.text and word.text in launch.shell_words and not word.expansions,
        )
    edits += _env_edits(run, launch, changed, gap)
    return _with_supplied_values(run.filled, Snippet(source, {}).run.filled).edit(edits)


def _over(word: Word, text: str) -> Edit:
    return Edit(word.start, word.end, text)


def _spell(launch: Launch, word: str) -> str:
    return launch.shell_words.get(word) or quote(word)


def _with_supplied_values(filled: Filled, plain: Filled) -> Filled:
    """Where the user's values changed what a variable gives, it is written out."""
    own = {(piece.source, piece.text) for piece in plain.pieces}
    kept = (piece if (piece.source, piece.text) in own else Piece(piece.text, piece.text) for piece in filled.pieces)
    return Filled(tuple(kept))


def _script_edits(run: DockerCommand, script: Word, launch: Launch, changed: set[str]) -> Iterator[Edit]:
    """Edits to the script of `bash -c`, made inside its quotes where it has just one pair."""
    server = run.server
    gap = separator(server.text, server.words)
    edits = word_edits(
        server.text,
        server.words,
        launch.argv,
        lambda at, _: _spell(launch, launch.argv[at]),
        after=server.words[0].end,
        gap=gap,
    )
    for word in server.assignments:
        if (name := word.text.partition("=")[0]) in changed:  # `-e` gives the new value
            is_exported = re.search(r"\bexport [^;&\n]*\Z", server.text[: word.start])
            edits.append(_over(word, name) if is_exported else removal(server.text, [word]))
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


def _env_edits(run: DockerCommand, launch: Launch, changed: set[str], gap: str) -> Iterator[Edit]:
    stated = [option for option in run.options if option.name == "--env"]
    names = [str(option.value).partition("=")[0] for option in stated]
    gone: list[Word] = []
    for name, option in zip(names, stated, strict=True):
        word = option.words[-1]
        hides_reference = "${" in word.text and not word.expansions and any(s in word.text for s in launch.secrets)
        if name not in launch.env:
            gone += option.words
        elif name in changed or hides_reference:
            yield _over(word, word.text.removesuffix(str(option.value)) + _assignment(name, launch.env[name]))
    yield from (removal(run.filled.text, words) for words in runs(run.words, gone))
    added = [_assignment(name, value) for name, value in launch.env.items() if name in changed and name not in names]
    if run.script:  # the container's shell expands these
        added += [name for name in launch.secrets if name not in launch.env and name in run.script.text]
    places = [*run.words[: run.words.index(run.image)], *(option.words[-1] for option in stated)]
    anchor = [word for word in places if word not in gone][-1]
    if added:
        yield Edit(anchor.end, anchor.end, "".join(f"{gap}-e {assignment}" for assignment in added))


def _assignment(name: str, value: str) -> str:
    return f"{quote(name)}={quote(value, every_reference=True)}"


def new_command(launch: Launch, origin: str) -> tuple[str, list[str]]:
    """A command that does what the recipe's launcher would, and what it leaves undone."""
    if launch.image is None:
        raise InputError(f"{origin} names no container, so it has no docker command. Export it as a recipe.")
    mounts, steps = _preparation(launch)
    lines = ["docker run"]
    lines += [name if value is None else f"{name} {_host_word(value)}" for name, value in _flags(launch, mounts)]
    lines += [f"-e {_assignment(name, value)}" for name, value in launch.env.items()]
    if steps or launch.shell_before or launch.shell_after or launch.shell_words:
        lines += [f"-e {name}" for name in launch.secrets if name not in launch.env]
        server = laid_out(launch.argv, lambda at: _in_script(_spell(launch, launch.argv[at])))
        before = "\n".join([*steps, launch.shell_before or ("" if launch.shell_after else "exec ")])
        script = f"{_in_script(before)}{server}{_in_script(launch.shell_after)}"
        lines += ["--entrypoint bash", f'{quote(launch.image)} -c "{script}"']
    else:
        words = launch.argv[1:]
        lines += [f"--entrypoint {quote(launch.argv[0])}", quote(launch.image)]
        lines += [laid_out(words, lambda at: quote(words[at]))] if words else []
    return " \\\n  ".join(lines) + "\n", list(_left_undone(launch))


def _in_script(text: str) -> str:
    """For double quotes, inside which a terminal's history expansion would still take a `!`."""
    return for_double_quotes(text).replace("!", "\"'!'\"")


def _flags(launch: Launch, mounts: list[str]) -> list[tuple[str, str | None]]:
    def identity(name: str, value: str | None) -> tuple[str, str]:
        parts = {"--volume": str(value).split(":")[1:2], "--ulimit": str(value).split("=")[:1]}
        return name, "".join(parts.get(name, []))

    own = [flag for flag in launch.docker_flags if flag[0] != "--entrypoint"]
    taken = {identity(*flag) for flag in own} | ({("--rm", "")} if "--restart" in dict(own) else set())
    hub = ("--volume", f"{_HUB_CACHE}:/root/.cache/huggingface")
    usual = [flag for flag in (*_COMMON, *_STYLE_FLAGS[launch.style], hub) if identity(*flag) not in taken]
    return [*usual, *own, *(("--volume", mount) for mount in mounts)]


def _host_word(value: str) -> str:
    return "~/" + quote(value[2:]) if value.startswith("~/") else quote(value, every_reference=True)


def _preparation(launch: Launch) -> tuple[list[str], list[str]]:
    """The read-only mounts, and the steps inside the container, that apply mods and `pre_exec`."""
    mounts: list[str] = []
    steps = []

    def staged(path: str) -> str:
        mounts.append(f"{path}:{_STAGE}/{len(mounts)}:ro")
        return f"{_STAGE}/{len(mounts) - 1}"

    for mod in launch.mods:
        if mod.path:
            place, folder = staged(mod.path), quote(f"/workspace/mods/{mod.name}")
            unpack = f"python3 -m zipfile -e {place}" if mod.path.endswith(".zip") else f"cp -r {place}/."
            run = f'(export WORKSPACE_DIR="$PWD" && cd {folder} && chmod +x run.sh && ./run.sh)'
            steps.append(f"mkdir -p {folder} && {unpack} {folder} && {run} || exit")
    for step in launch.pre_exec:
        if isinstance(step, Copy):
            place, dest = staged(step.source), quote(step.dest)
            name = quote(PurePosixPath(step.source).name)
            steps.append(
                f"mkdir -p {dest} && {{ cp -r {place}/. {dest} 2>/dev/null || cp {place} {dest}/{name}; }} || exit"
            )
        else:
            steps.append(f"bash -c {shlex.quote(step)} || exit")
    return mounts, steps


def _left_undone(launch: Launch) -> Iterator[str]:
    if missing := [mod.name for mod in launch.mods if mod.path is None]:
        yield f"These mods were not found, so the command does not apply them: {', '.join(missing)}. It may not start."
    if launch.post_exec or launch.post_commands:
        yield "The command does not run the recipe's `post_exec` or `post_commands`."
    if launch.nodes > 1:
        yield f"The recipe needs {launch.nodes} nodes, and this command starts only one container."
    if launch.engine in ("vllm", "sglang") and _ALLOCATOR not in launch.env:
        yield f"The recipe's launcher also sets {_ALLOCATOR}=expandable_segments:True. Add it with -e to match."
