"""What the user should know about a recipe that autotune wrote. It stands in that text, so an export keeps it."""

from __future__ import annotations

import re

from autotune.records import Source

CONTAINER = "container:"  # begins the origin of one that was read from Docker
NOTE = "# Note from autotune: "


def notes_of(source: Source) -> list[str]:
    return re.findall(rf"^{NOTE}(.*)", source.text, re.MULTILINE)
