"""The one set of figures: estimates, the front, sensitivity and the verdict. Nothing here does I/O."""
