"""The HTTP client that the probes and the recorder share, and what it reads from a reply."""
