"""The quality probes: quick checks, the divergence of token probabilities and scored suites."""
