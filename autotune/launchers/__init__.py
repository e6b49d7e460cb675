"""The life of one boot: a server is started on a host, watched and removed."""

from autotune.launchers.commands import ask
from autotune.launchers.facts import cached_models, hub_facts, model_facts
from autotune.launchers.launcher import Launcher, clean_up, open_launcher
from autotune.launchers.preparation import missing
from autotune.launchers.served import Served

__all__ = [
    "Launcher",
    "Served",
    "ask",
    "cached_models",
    "clean_up",
    "hub_facts",
    "missing",
    "model_facts",
    "open_launcher",
]
