"""Follow a shell script as far as it is certain, to the commands that start a server. Nothing is ever run."""
