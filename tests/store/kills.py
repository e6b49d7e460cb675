"""Work that is killed in the middle of its writes to the database."""

import os
import signal

import sqlalchemy

from autotune.store import find_study


def survives(work, name, address, writes):
    """Run `work(stored)` in a child process that kills itself after so many writes. Tell whether it ended first."""
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        assert status in (0, signal.SIGKILL)
        return status == 0
    try:
        stored, seen = find_study(name, address), []

        @sqlalchemy.event.listens_for(stored.database.storage.engine, "after_cursor_execute")
        def count(_connection, _cursor, statement, *_):
            if statement.lower().startswith(("insert", "update", "delete")):
                seen.append(statement)
                if len(seen) == writes:
                    os.kill(os.getpid(), signal.SIGKILL)

        work(stored)
        os._exit(0)
    finally:
        os._exit(1)
