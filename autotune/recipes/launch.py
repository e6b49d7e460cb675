"""The records of `autotune.launch`, for the modules that import them from here."""

from autotune.launch import Copy, Launch, Mod

__all__ = ["Copy", "Launch", "Mod"]
