"""A study's header: all that describes it, which is everything but its trials and the owner's prompts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autotune.records import Conversation, Study
from autotune.store import codec
from autotune.store.database import Database

HEADER = "autotune"  # its key among the study's user attributes
# The owner's prompts may be megabytes, and the header is read at every step. So they are written once, among the
# system attributes, which Optuna's dashboard does not show either. Each image has an attribute of its own.
_PROMPTS = "autotune.prompts"
_IMAGE = "autotune.image."  # followed by its digest


@dataclass(frozen=True)
class Prompts:
    """The owner's own prompts, and the images that they refer to, by workload."""

    by_workload: Mapping[str, tuple[Conversation, ...]]
    images: Mapping[str, _StoredImages]


class _StoredImages(Mapping[str, str]):
    """A workload's images by digest. Each is read from the database when a replay first needs it."""

    def __init__(self, database: Database, study_id: int, digests: list[str]) -> None:
        self._database, self._study_id = database, study_id
        self._data: dict[str, str | None] = dict.fromkeys(digests)

    def __getitem__(self, digest: str) -> str:
        data = self._data[digest] or self._database.system_attribute(self._study_id, _IMAGE + digest)
        self._data[digest] = data
        return str(data)

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self._data.keys() == set(other)  # a digest stands for its data


def write_prompts(database: Database, study_id: int, study: Study, scrub: Callable[[str], str]) -> None:
    storage, workloads = database.storage, [workload for workload in study.probes.workloads if workload.prompts]
    by_workload = {workload.name: workload.prompts for workload in workloads}
    digests = {workload.name: list(workload.images) for workload in workloads}
    storage.set_study_system_attr(
        study_id, _PROMPTS, codec.encode({"by_workload": by_workload, "images": digests}, scrub)
    )
    for workload in workloads:
        for digest, data in workload.images.items():
            storage.set_study_system_attr(study_id, _IMAGE + digest, data)


def read_prompts(database: Database, study_id: int) -> Prompts:
    document = database.system_attribute(study_id, _PROMPTS) or {}
    by_workload = {
        name: tuple(codec.decode(Conversation, conversation) for conversation in conversations)
        for name, conversations in document.get("by_workload", {}).items()
    }
    images = {name: _StoredImages(database, study_id, digests) for name, digests in document.get("images", {}).items()}
    return Prompts(by_workload, images)


def encode_header(study: Study, scrub: Callable[[str], str]) -> dict[str, Any]:
    workloads = tuple(replace(workload, prompts=(), images={}) for workload in study.probes.workloads)
    fields = codec.encode(replace(study, probes=replace(study.probes, workloads=workloads), trials=()), scrub)
    del fields["trials"], fields["state"]
    return {"format": codec.FORMAT, "study": fields}


def decode_header(fields: Any, prompts: Prompts) -> Study:
    study = codec.decode(Study, fields)
    workloads = tuple(
        replace(
            workload,
            prompts=prompts.by_workload.get(workload.name, workload.prompts),
            images=prompts.images.get(workload.name, workload.images),
        )
        for workload in study.probes.workloads
    )
    return replace(study, probes=replace(study.probes, workloads=workloads))
