"""Rules for speculative decoding that is wasted, or that is there to be had and is off."""

from __future__ import annotations

from autotune.diagnosis.evidence import Evidence
from autotune.engines.checkpoint import Checkpoint
from autotune.records import Finding
from autotune.space import METHOD, NO_SPECULATION

_FEWEST_TOKENS = 32
_DEAD_SHARE = 0.1  # a drafter that fits its model gets over half of its first tokens accepted
_TURN_ON_MTP = {
    "vllm": """--speculative-config '{"method":"mtp","num_speculative_tokens":2}'""",
    "sglang": "--speculative-algorithm NEXTN",
    "llama_cpp": "--spec-type draft-mtp --spec-draft-n-max 2",
}


def dead_drafter(evidence: Evidence) -> Finding | None:
    """Source: the engines' acceptance counters. The probes include a copying task, which any live method wins."""
    if not (text := _never_drafts(evidence) or _never_accepted(evidence)):
        return None
    fix = "Use a drafter that was trained for this checkpoint, or turn speculation off to get its time and memory back."
    return Finding("dead_drafter", text, fix, {METHOD: NO_SPECULATION})


def _never_drafts(evidence: Evidence) -> str | None:
    reason = evidence.boot.no_effect.get(METHOD)
    runs_another_method = evidence.probed.drafts and evidence.probed.drafts.drafted_tokens
    return (
        f"Speculation has no effect: {reason}." if reason and evidence.speculation and not runs_another_method else None
    )


def _never_accepted(evidence: Evidence) -> str | None:
    drafts = evidence.probed.drafts
    if not drafts or drafts.reply_tokens < _FEWEST_TOKENS:
        return None
    # A look-up in the text drafts only now and then, and costs nothing in between. A draft model always costs time.
    has_draft_model = evidence.speculation and evidence.speculation.has_draft_model
    drafts_rarely = drafts.drafted_tokens is not None and drafts.drafted_tokens < drafts.reply_tokens / 4
    share = drafts.accepted_tokens / drafts.reply_tokens if drafts.first_position is None else drafts.first_position
    if share >= _DEAD_SHARE or (drafts_rarely and not has_draft_model):
        return None
    of_all = "" if drafts.drafted_tokens is None else f" of {drafts.drafted_tokens}"
    first = "" if drafts.first_position is None else f" ({drafts.first_position:.0%} at the first position)"
    return (
        f"Speculation gains nothing: in {drafts.reply_tokens} tokens of replies, {drafts.accepted_tokens}{of_all} "
        f"drafted tokens were accepted{first}."
    )


def unused_mtp(evidence: Evidence) -> Finding | None:
    """Source: the MTP layers that config.json or the GGUF header names."""
    layers, flags = Checkpoint(evidence.facts).mtp_layers, _TURN_ON_MTP.get(evidence.engine.name)
    if not layers or not flags or evidence.speculates is not False:
        return None
    text = f"The checkpoint has a multi-token prediction (MTP) head, of depth {layers}, and speculation is off."
    return Finding("unused_mtp", text, f"Add {flags}.", {METHOD: "mtp"})
