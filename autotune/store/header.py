"""A study's header: all that describes it, which is everything but its trials."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autotune.records import Conversation, Study
from autotune.store import codec

HEADER = "autotune"  # its key among the study's user attributes
# The owner's prompts may be megabytes, and the header is read at every step. So they are written once, among the
# system attributes, which Optuna's dashboard does not show either. The first release kept them in the header.
PROMPTS = "autotune.prompts"


@dataclass(frozen=True)
class Prompts:
    """The owner's own prompts, by workload."""

    by_workload: Mapping[str, tuple[Conversation, ...]]

    @classmethod
    def of(cls, study: Study) -> Prompts:
        return cls({workload.name: workload.prompts for workload in study.probes.workloads if workload.prompts})


def encode_header(study: Study, apart: Prompts, scrub: Callable[[str], str]) -> dict[str, Any]:
    bare = _with_prompts(study, dict.fromkeys(apart.by_workload, ()))
    fields = codec.encode(replace(bare, trials=()), scrub)
    del fields["trials"], fields["state"]
    return {"format": codec.FORMAT, "study": fields}


def decode_header(name: str, document: Any, apart: Prompts) -> Study:
    codec.check_format(name, document["format"])
    return _with_prompts(codec.decode(Study, document["study"]), apart.by_workload)


def _with_prompts(study: Study, prompts: Mapping[str, tuple[Conversation, ...]]) -> Study:
    workloads = [replace(w, prompts=prompts.get(w.name, w.prompts)) for w in study.probes.workloads]
    return replace(study, probes=replace(study.probes, workloads=tuple(workloads)))
