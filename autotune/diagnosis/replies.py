"""Rules for replies that are broken, missing or in the wrong form."""

from __future__ import annotations

from collections import Counter

from autotune.diagnosis.evidence import Evidence
from autotune.engines.named import KV_DTYPE
from autotune.records import Finding
from autotune.space import METHOD, NO_SPECULATION, Value

_FAILED_SHARE, _FEWEST_FAILED = 0.05, 2
_NOTABLE_THINKING = 0.1  # of a reply
_TOOL_PARSER = {
    "vllm": "Add --enable-auto-tool-choice, and the --tool-call-parser that the model's card names.",
    "llama_cpp": "Add --jinja, and check that the chat template is the model's own.",
}
_REASONING_PARSER = {"llama_cpp": "Add --jinja --reasoning-format deepseek."}


def broken_replies(evidence: Evidence) -> Finding | None:
    """Source: owners' reports of loops and rows of `!` from bad kernels, quantised caches and speculation."""
    probed = evidence.probed
    for flaws, when in ((probed.flaws, ""), (probed.overlap_flaws, " while requests overlap")):
        found = Counter(filter(None, flaws))
        unnatural = sum(count for flaw, count in found.items() if flaw not in probed.natural_flaws)
        if unnatural >= 2 or found.total() == len(flaws) >= 3:
            text = f"Replies {found.most_common(1)[0][0]}{when}: {found.total()} of {len(flaws)} were broken."
            return _with_plain_settings(text, evidence)
    return None


def _with_plain_settings(text: str, evidence: Evidence) -> Finding:
    plain: dict[str, Value] = {}
    suspects = []
    if evidence.has_quantised_kv:
        plain[KV_DTYPE] = "f16" if evidence.engine.name == "llama_cpp" else "bfloat16"
        suspects.append("a 16-bit KV cache")
    if evidence.speculates:
        plain[METHOD] = NO_SPECULATION
        suspects.append("no speculation")
    fix = "Check the weights, the chat template and any overrides of the model's config, then try another image."
    return Finding("broken_replies", text, f"Try {' and '.join(suspects)}. {fix}" if plain else fix, plain or None)


def failing_requests(evidence: Evidence) -> Finding | None:
    """Source: vLLM's count of requests by the reason for which they ended."""
    failed, requests = evidence.totals.failed_requests, evidence.totals.requests
    if not failed or not requests or failed < max(_FEWEST_FAILED, _FAILED_SHARE * requests):
        return None
    text = f"Since its start, {failed:,} of {requests:,} requests ended in an error of the server."
    return Finding("failing_requests", text, "Read the first traceback in the server's log.")


def no_tool_parser(evidence: Evidence) -> Finding | None:
    """Source: the engines' guides to tool calling. A server that refuses tools says so itself, and is not a finding."""
    if not evidence.probed.call_as_text:
        return None
    fix = _TOOL_PARSER.get(evidence.engine.name, "Add the --tool-call-parser that the model's card names.")
    return Finding("no_tool_parser", "A tool call came back as text, which an agent cannot run.", fix)


def no_reasoning_parser(evidence: Evidence) -> Finding | None:
    """Source: the engines' guides to reasoning models."""
    if not evidence.probed.thinking_as_text:
        return None
    fix = _REASONING_PARSER.get(evidence.engine.name, "Add the --reasoning-parser that the model's card names.")
    return Finding(
        "no_reasoning_parser", "The model's thinking came back inside its answer, with its <think> tags.", fix
    )


def thinking_note(evidence: Evidence) -> str | None:
    """Describe what thinking costs. Less of it changes the answers, so it is never a finding."""
    share, seconds = evidence.probed.thinking_share, evidence.probed.thinking_s
    if share is None or share < _NOTABLE_THINKING:
        return None
    return (
        f"Thinking was {share:.0%} of the reply to a simple question, and took {seconds:.1f} s. A lower reasoning "
        "effort would shorten turns, but it changes the answers, so autotune does not tune it unasked."
    )
