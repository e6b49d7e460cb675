"""Beliefs about latency, failure and quality. No I/O."""
