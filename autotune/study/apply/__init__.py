"""Serve a study's winner in place of the container that the study was made from, and go back again."""
