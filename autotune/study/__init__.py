"""Plan, run, resume and export a study."""
