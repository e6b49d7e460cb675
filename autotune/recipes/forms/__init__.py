"""Every kind of file that starts a server, other than a recipe. Each is one module that reads it and edits it."""

from autotune.recipes.forms.base import Form
from autotune.recipes.forms.compose import Compose
from autotune.recipes.forms.config import Config
from autotune.recipes.forms.llama_swap import LlamaSwap
from autotune.recipes.forms.preset import Preset
from autotune.recipes.forms.script import Script
from autotune.recipes.forms.systemd import Unit

__all__ = ["FORMS", "Form"]

# By the name that a stored study holds.
FORMS: dict[str, type[Form]] = {
    "script": Script,
    "compose": Compose,
    "llama-swap": LlamaSwap,
    "systemd": Unit,
    "config": Config,
    "preset": Preset,
}
