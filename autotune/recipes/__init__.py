"""Read a recipe, render it, and write it back."""
