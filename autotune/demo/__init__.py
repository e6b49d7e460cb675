"""A real study on this machine's CPU."""
