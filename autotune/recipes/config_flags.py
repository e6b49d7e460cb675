"""The flags in the `--config` file that a server's command names.

A trial gets them on its command line, where the knobs see them and can take one out. An export names the file again
if the command line can make all the changes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from autotune.launch import Launch
from autotune.recipes.programs import flags_of, programs
from autotune.recipes.read.server import flag_value, is_flag, model_of
from autotune.recipes.text.shell import quote, secrets_in
from autotune.recipes.write.word_edits import groups

ConfigFlags = Mapping[str, Sequence[str]]  # by the file's path, as the server is given it
Group = tuple[str, ...]  # a flag with its values

_CONFIG = "--config"


def config_path(launch: Launch) -> str | None:
    """Return the path after --config. The engines do not read a file that is given as `--config=PATH`."""
    if launch.engine not in programs() or _CONFIG not in launch.argv:
        return None
    return launch.expanded(flag_value(launch.argv, (_CONFIG,)) or "")


def with_config_flags(launch: Launch, files: ConfigFlags) -> Launch:
    """Return the launch with its file's flags in place of --config, but for those that its command overrides."""
    path = config_path(launch)
    if path is None or path not in files:
        if unread := path or flag_value(launch.argv, ("--models-preset",)):
            note = f"The knobs do not see the settings in {PurePosixPath(unread).name}. To tune those, give that file."
            return replace(launch, notes=(*launch.notes, note))
        return launch
    at = launch.argv.index(_CONFIG)
    before, after = launch.argv[:at], launch.argv[at + 2 :]
    added = _not_overridden(launch, files[path])
    if (model := next((group for group in added if group[0] == "--model"), None)) and "serve" in before:
        added.remove(model)
        place = before.index("serve") + 1
        before = (*before[:place], *model[1:], *before[place:])
    words = [word for group in added for word in group]
    argv = (*before, *words, *after)
    notes = [f"{word} stands for `false` in {path}, which vLLM 0.23 ignores." for word in words if _is_negative(word)]
    return replace(
        launch,
        argv=argv,
        model=launch.model or model_of(argv),
        shell_words={**launch.shell_words, **{word: quote(word) for word in words if secrets_in(word)}},
        notes=(*launch.notes, *notes),
    )


def with_config_file(launch: Launch, own: Launch, files: ConfigFlags) -> Launch | None:
    """Return `launch` as the --config of `own`, the source's command, and the flags that override that file.

    Return None if the file sets something that `launch` lacks, since no flag takes a setting out.
    """
    path = config_path(own)
    if path is None or path not in files:
        return launch
    if own.own_files and own.own_files.snapshot and secrets_in(" ".join(files[path])):
        return None  # the snapshot's copy of the file has its secrets overwritten
    from_file = [group for group in _not_overridden(own, files[path]) if not _is_negative(group[0])]
    head, *flags = _groups(launch.argv)
    if ("--model", head[-1]) in from_file:
        head = head[:-1]
    kept = [group for group in flags if group not in from_file]
    at = own.argv.index(_CONFIG)
    kept.insert(len(_groups(own.argv[:at])) - 1, own.argv[at : at + 2])
    named = replace(
        launch,
        argv=(*head, *(word for group in kept for word in group)),
        shell_words={**own.shell_words, **launch.shell_words},
        model=launch.model if own.model else None,
    )
    return named if sorted(_groups(with_config_flags(named, files).argv)) == sorted(_groups(launch.argv)) else None


def _not_overridden(launch: Launch, words: Sequence[str]) -> list[Group]:
    def name(flag: str) -> str:
        return flags_of(launch.engine).resolve(flag.partition("=")[0])[0]

    stated = {name(word) for word in launch.argv if is_flag(word)}
    stated |= {name("--model")} if model_of(launch.argv) else set()
    return [group for group in _groups(words) if name(group[0]) not in stated]


def _groups(words: Sequence[str]) -> list[Group]:
    return [tuple(words[group.start : group.stop]) for group in groups(words)]


def _is_negative(word: str) -> bool:
    return word.startswith("--no-")
