"""Read a recipe, render it, and write it back."""

from autotune.launch import Launch
from autotune.recipes.programs import engine_of
from autotune.recipes.read.rendering import placeholders, render, with_its_launch
from autotune.recipes.read.secret_references import without_secrets
from autotune.recipes.read.server import model_of
from autotune.recipes.read.sources import read_source
from autotune.recipes.write.export import Export, write_back

__all__ = [
    "Export",
    "Launch",
    "engine_of",
    "model_of",
    "placeholders",
    "read_source",
    "render",
    "with_its_launch",
    "without_secrets",
    "write_back",
]
