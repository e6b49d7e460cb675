"""The owner's own containers: what they run, a snapshot of their files, and pausing them for a study."""
