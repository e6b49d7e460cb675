"""Intervals, front, effects and verdict."""
