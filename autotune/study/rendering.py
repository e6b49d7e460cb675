"""A recipe with knobs set, outside any study."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.launch import Launch
from autotune.recipes import Export, write_back
from autotune.records import LOCAL, LaunchOptions, ModelFacts, Source
from autotune.sources import export_lines, open_source
from autotune.sources.snapshots import make_snapshots
from autotune.space import Settings
from autotune.spaces.apply import apply_sets, launch_for, placeholder_values
from autotune.study.setup import facts_for, lift_secrets


@dataclass(frozen=True)
class Rendered:
    """A file, the knobs that were set on it, and what it then starts."""

    source: Source
    settings: Settings
    launch: Launch
    host: str = LOCAL

    def as_recipe(self, folder: Path) -> Export:
        """Return the file with the knobs set. If it runs a snapshot of a container, take that snapshot."""
        defaults = placeholder_values(self.settings)
        comment = "\n".join(export_lines(self.source, self.launch))
        export = write_back(self.source, self.launch, comment=comment, folder=folder, defaults=defaults)
        make_snapshots([self.source], self.host, lambda text: None)
        return export


def render_recipe(
    reference: str, sets: Mapping[str, str], *, host: str = LOCAL, service: str | None = None
) -> Rendered:
    source, _ = open_source(reference, host=host, service=service)
    source, settings = apply_sets(source, lift_secrets(sets)[0])
    # Only dtype depends on the checkpoint: it may pick another file, or be what `auto` already gives.
    facts = facts_for(source, settings, LaunchOptions(hosts=(host,))) if "dtype" in settings else ModelFacts()
    return Rendered(source, settings, launch_for(source, settings, facts), host)


def command_lines(launch: Launch) -> str:
    """Return the server's command with one flag on each line, ready to paste into a shell."""
    words = [launch.shell_words.get(word) or shlex.quote(word) for word in launch.argv]
    flags = (word.startswith("-") and not word[1:2].isdigit() and word != "-m" for word in words)
    return "".join(f" \\\n  {word}" if is_flag else f" {word}" for word, is_flag in zip(words, flags, strict=True))[1:]
