"""Statistical models of latency, failure and quality. Nothing here does I/O."""
