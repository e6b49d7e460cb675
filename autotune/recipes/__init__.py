"""Read a recipe, render it, and write it back."""

from autotune.recipes.launch import Launch
from autotune.recipes.read.rendering import placeholders, render
from autotune.recipes.read.sources import read_source
from autotune.recipes.write.export import Export, write_back

__all__ = ["Export", "Launch", "placeholders", "read_source", "render", "write_back"]
