"""Fetch a CPU engine and a small model, and write an ordinary study file for them."""

from autotune.demo.prepare import Demo, prepare_demo

__all__ = ["Demo", "prepare_demo"]
