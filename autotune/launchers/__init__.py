"""Starts and removes servers on a host, local or over ssh."""

from autotune.launchers.checkpoints import model_facts
from autotune.launchers.health import Finding, doctor
from autotune.launchers.host import Host, open_host
from autotune.launchers.launcher import Launcher, clean_up, open_launcher
from autotune.launchers.preparation import missing
from autotune.launchers.served import Served

__all__ = [
    "Finding",
    "Host",
    "Launcher",
    "Served",
    "clean_up",
    "doctor",
    "missing",
    "model_facts",
    "open_host",
    "open_launcher",
]
