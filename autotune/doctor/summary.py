"""What a checkup says besides its findings, and the whole as text for a forum post or as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any

from autotune.diagnosis import Evidence, diagnose
from autotune.diagnosis.ceiling import GB10_BYTES_PER_S, bytes_per_step
from autotune.diagnosis.machine import nccl_transports
from autotune.diagnosis.replies import thinking_note
from autotune.doctor.checkup import Checkup
from autotune.engines import Counters
from autotune.recipes.nodes import gpus
from autotune.report.wording import count, file_size

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "llama_cpp": "llama.cpp"}
_METRICS_FLAG = {
    "vllm": "without --disable-log-stats",
    "sglang": "with --enable-metrics",
    "llama_cpp": "with --metrics",
}


def checkup_document(checkup: Checkup) -> dict[str, Any]:
    evidence = checkup.evidence
    return {
        "engine": evidence.engine.name,
        "version": evidence.boot.version,
        "model": checkup.model,
        "findings": [asdict(finding) for finding in diagnose(evidence)],
        "decode_tps": evidence.probed.decode_tps,
        "gb10_ceiling_tps": _ceiling_tps(evidence),
        "notes": list(_notes(evidence)),
        "unseen": list(_unseen(checkup)),
    }


def checkup_lines(checkup: Checkup) -> Iterator[str]:
    """Yield the text. It names no host, address or folder, so that it can be posted as it is."""
    evidence = checkup.evidence
    findings, unseen = diagnose(evidence), list(_unseen(checkup))
    is_path = checkup.model.startswith(("/", ".", "~")) or checkup.model.count("/") > 1
    model = PurePosixPath(checkup.model).name if is_path else checkup.model
    engine = " ".join(filter(None, (_ENGINES.get(evidence.engine.name, "an unknown engine"), evidence.boot.version)))
    gpu = f", {evidence.machine.gpu}" if evidence.machine and evidence.machine.gpu else ""
    nothing = "no problem found" + (" in what could be seen" if unseen else "")
    yield f"{model} on {engine}{gpu}: {count(len(findings), 'problem') if findings else nothing}."
    for number, finding in enumerate(findings, 1):
        yield from ("", f"{number}. {finding.cause}: {finding.evidence}", f"   Fix: {finding.fix}")
    if notes := list(_notes(evidence)):
        yield from ("", *notes)
    if unseen:
        yield from ("", "Not seen:", *(f"- {subject}" for subject in unseen))


def _ceiling_tps(evidence: Evidence) -> float | None:
    size = bytes_per_step(evidence.facts)
    return size and GB10_BYTES_PER_S * (gpus(evidence.launch.argv) if evidence.launch else 1) / size


def _notes(evidence: Evidence) -> Iterator[str]:
    if speed := _speed_note(evidence):
        yield speed
    totals, repeat = evidence.totals, evidence.probed.repeat
    if repeat and repeat.hit and totals.cache_queries:
        share = (totals.cache_hits or 0) / totals.cache_queries
        yield f"The prefix cache works. Since the server's start, {share:.0%} of prompt tokens came from it."
    if thinking := thinking_note(evidence):
        yield thinking
    if evidence.probed.refuses_tools:
        yield "It refuses requests that offer tools, so an agent would need it started with a tool-call parser."


def _speed_note(evidence: Evidence) -> str:
    decode_tps, ceiling_tps = evidence.probed.decode_tps, _ceiling_tps(evidence)
    text = f"One stream decodes {decode_tps:.1f} tok/s. " if decode_tps else ""
    if not ceiling_tps:
        return text.strip()
    size = file_size(round(bytes_per_step(evidence.facts) or 0))
    text += f"A step reads about {size} of weights, so a DGX Spark's memory allows {ceiling_tps:,.0f} steps/s"
    if evidence.speculates:
        text += ", each of which can yield several tokens with speculation"
    elif decode_tps and evidence.machine and "GB10" in (evidence.machine.gpu or ""):
        text += f", and this is {decode_tps / ceiling_tps:.0%} of that"
    return f"{text}."


def _unseen(checkup: Checkup) -> Iterator[str]:
    evidence = checkup.evidence
    if not evidence.launch:
        yield "its flags and its log, which show eager mode, graph sizes, kernels and NCCL; give it as container:NAME"
    elif not evidence.log.strip():
        yield "its log, which is neither Docker's nor in a file, and would show graph sizes, kernels and NCCL"
    elif evidence.launch.nodes > 1 and not nccl_transports(evidence):
        yield "NCCL's transport, which it logs only with NCCL_DEBUG=INFO"
    if evidence.totals == Counters():
        how = _METRICS_FLAG.get(evidence.engine.name)
        yield "its counters, which show queueing and pre-emptions" + (f"; start it {how}" if how else "")
    if not (evidence.facts.config or evidence.facts.gguf):
        yield "the model's config, which shows an MTP head and the limit that memory bandwidth sets"
    if evidence.speculates and not evidence.probed.drafts:
        yield "how many drafts are accepted"
    if not evidence.machine:
        yield "its host's clock and swap; add --host"
    if evidence.is_busy:
        yield "its speed, its thinking and requests that overlap, since others were using it"
    yield from checkup.unprobed
