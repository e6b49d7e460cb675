"""Every kind of file that starts a server, other than a recipe. Each is one module that reads it and edits it."""

from autotune.recipes.formats.base import Form
from autotune.recipes.formats.compose import Compose
from autotune.recipes.formats.config import Config
from autotune.recipes.formats.container import Container
from autotune.recipes.formats.llama_swap import LlamaSwap
from autotune.recipes.formats.preset import Preset
from autotune.recipes.formats.script import Script
from autotune.recipes.formats.systemd import Unit

__all__ = ["FORMS", "Form"]

# By the name that a stored study holds.
FORMS: dict[str, type[Form]] = {
    "script": Script,
    "container": Container,
    "compose": Compose,
    "llama-swap": LlamaSwap,
    "systemd": Unit,
    "config": Config,
    "preset": Preset,
}
