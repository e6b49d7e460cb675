"""Read a recipe, render it, and write it back."""

from autotune.recipes.launch import Launch
from autotune.recipes.rendering import placeholders, render
from autotune.recipes.sources import read_source

__all__ = ["Launch", "placeholders", "read_source", "render"]
