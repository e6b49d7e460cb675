"""Knobs to arguments and back, and readers of logs and metrics."""
