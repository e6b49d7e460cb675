"""The life of one boot: a server is started on a host, watched and removed."""

from autotune.launchers.checkpoints import model_facts
from autotune.launchers.launcher import Launcher, clean_up, open_launcher
from autotune.launchers.preparation import missing
from autotune.launchers.served import Served

__all__ = ["Launcher", "Served", "clean_up", "missing", "model_facts", "open_launcher"]
