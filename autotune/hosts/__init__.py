"""The machine that serves, local or over ssh: its agent, memory, lock and Docker engine."""
