"""The speed probe: it sends a workload's conversations, and times and judges the replies."""
