"""From an owner's file to what it would run."""
