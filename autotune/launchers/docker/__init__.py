"""The docker launcher: a container for each trial."""
