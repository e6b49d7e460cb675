"""Scored items that give quality, 0-100."""
