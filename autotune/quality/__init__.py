"""The quality probes: quick checks, teacher-forced divergence and scored suites."""
