"""Studies of format 1, as the releases' own code stored them. Never regenerate one.

`demo` ran on llama.cpp, and the others on the scripted server.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import optuna

FIXTURES = Path(__file__).parent.parent / "fixtures"


class Old(NamedTuple):
    file: str
    name: str
    revision: int  # 1 if commit 7f39e5c stored it, and 2 if 9c99f61 did

    def __str__(self):
        return f"{self.name}-{self.revision}"

    def copy_to(self, folder):
        """Return the address of a copy. Its trial in flight, if any, began since this host last restarted."""
        path = shutil.copy(FIXTURES / self.file, folder)
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        with closing(sqlite3.connect(path)) as raw, raw:
            raw.execute(
                "update trial_user_attributes set value_json = json_set(value_json, '$.host_boot_id', ?) "
                "where key = 'autotune' and value_json ->> 'outcome' is null",
                [boot_id],
            )
        return f"sqlite:///{path}"


SCRIPTED = Old("format-1.db", "scripted", 1)
DEMO = Old("demo-1.db", "demo", 1)
OWN_PROMPTS = Old("own-prompts-1.db", "own-prompts", 1)  # a `docker run` script with MTP, and only the KV cache varied
RECORDED = Old("later-1.db", "recorded", 2)  # the same, on recorded conversations
KILLED = (Old("killed-1.db", "killed", 1), Old("later-1.db", "killed", 2))
EVERY = (
    SCRIPTED,
    DEMO,
    OWN_PROMPTS,
    RECORDED,
    *KILLED,
    Old("later-1.db", "compared", 2),
    Old("later-1.db", "container", 2),
)


def contents(address, name):
    """Return everything that Optuna holds of a study, in a form that can be compared."""
    study = optuna.load_study(study_name=name, storage=address.replace("postgresql:", "postgresql+psycopg:"))
    system_attributes = study._storage.get_study_system_attrs(study._study_id)
    return study.directions, json.dumps([study.user_attrs, system_attributes], sort_keys=True), study.trials
