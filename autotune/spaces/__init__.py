"""Read a space, fit it to a recipe, and apply settings."""
