"""The code that runs on the serving host. It is sent down a pipe and run from memory, so nothing is installed there.

These modules use the standard library of Python 3.9 and each other, nothing else. `Host.call` runs their functions,
whose arguments and results are JSON.
"""

# In the order in which they import each other.
MODULES = (
    "machine",
    "containers",
    "lock",
    "lease",
    "guard",
    "gguf",
    "programs",
    "weights",
    "load",
    "watchdog",
    "jobs",
    "main",
)
