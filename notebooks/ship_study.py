"""Replace data/demo.db with a fresh run of the demo, less the name of the machine that ran it.

The cache's path is part of the stored recipe, so use one that says nothing about you:

    export AUTOTUNE_CACHE=/var/cache/autotune AUTOTUNE_HOME=$(mktemp -d)
    autotune demo && python notebooks/ship_study.py "$AUTOTUNE_HOME/studies.db"
"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

SHIPPED = Path(__file__).parent / "data" / "demo.db"


def ship(database: Path) -> None:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as original:
            original.backup(copy)
        copy.execute(
            "update study_user_attributes set value_json = json_remove(value_json, ?) where key = 'autotune'",
            ["$.study.pins.local.machine.hostname"],
        )
        SHIPPED.unlink(missing_ok=True)
        copy.execute("vacuum into ?", [str(SHIPPED)])


if __name__ == "__main__":
    ship(Path(sys.argv[1]))
