"""Read a recipe, render it, and write it back."""

from autotune.recipes.export import Export, write_back
from autotune.recipes.launch import Launch
from autotune.recipes.rendering import placeholders, render
from autotune.recipes.sources import read_source

__all__ = ["Export", "Launch", "placeholders", "read_source", "render", "write_back"]
