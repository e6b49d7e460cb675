"""A study's header: all that describes it, which is everything but its trials and the owner's prompts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autotune.records import Conversation, Study
from autotune.store import codec
from autotune.store.database import Database

HEADER = "autotune"  # its key among the study's user attributes
# The owner's prompts may be megabytes, and the header is read at every step. So they are written once, among the
# system attributes, which Optuna's dashboard does not show either.
_PROMPTS = "autotune.prompts"


@dataclass(frozen=True)
class Prompts:
    """The owner's own prompts, by workload."""

    by_workload: Mapping[str, tuple[Conversation, ...]]


def write_prompts(database: Database, study_id: int, study: Study, scrub: Callable[[str], str]) -> None:
    prompts = Prompts({workload.name: workload.prompts for workload in study.probes.workloads if workload.prompts})
    database.storage.set_study_system_attr(study_id, _PROMPTS, codec.encode(prompts, scrub))


def read_prompts(database: Database, study_id: int) -> Prompts:
    return codec.decode(Prompts, database.system_attribute(study_id, _PROMPTS) or {"by_workload": {}})


def encode_header(study: Study, scrub: Callable[[str], str]) -> dict[str, Any]:
    workloads = tuple(replace(workload, prompts=()) for workload in study.probes.workloads)
    fields = codec.encode(replace(study, probes=replace(study.probes, workloads=workloads), trials=()), scrub)
    del fields["trials"], fields["state"]
    return {"format": codec.FORMAT, "study": fields}


def decode_header(fields: Any, prompts: Prompts) -> Study:
    study = codec.decode(Study, fields)
    workloads = [replace(w, prompts=prompts.by_workload.get(w.name, w.prompts)) for w in study.probes.workloads]
    return replace(study, probes=replace(study.probes, workloads=tuple(workloads)))
