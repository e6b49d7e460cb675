"""What to boot next, and how long to probe it."""
