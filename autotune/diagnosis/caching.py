"""Rules for a prefix cache that is off, or that never hits. Either makes an agent read its whole history each turn."""

from __future__ import annotations

from autotune.diagnosis.evidence import Evidence, Repeat
from autotune.engines.checkpoint import Checkpoint
from autotune.records import Finding
from autotune.space import METHOD, NO_SPECULATION, PREFIX_CACHING

_TURN_ON = {
    "vllm": "Start it with --enable-prefix-caching, in place of any --no-enable-prefix-caching.",
    "sglang": "Remove --disable-radix-cache.",
    "llama_cpp": "Remove --no-cache-prompt.",
}
# Without a count of cached tokens, only a slow first reading that is just as slow again shows a miss.
_SLOW_READING_S, _JUST_AS_SLOW = 1.0, 0.8


def is_off(evidence: Evidence) -> bool:
    """Tell whether prefix caching is off. What the server says of itself outweighs its flags."""
    repeat = evidence.probed.repeat
    if repeat and ((repeat.cached_tokens and repeat.hit) or repeat.hits_when_asked):
        return not repeat.hit
    stated = evidence.flag(PREFIX_CACHING) if evidence.engine.has_named_knobs else None
    return evidence.boot.resolved.get(PREFIX_CACHING, stated) is False


def has_missed(repeat: Repeat) -> bool:
    """Tell whether a repeated prompt was certainly read again."""
    if repeat.hit or not repeat.is_conclusive:
        return False
    return repeat.cached_tokens is not None or repeat.again_s >= max(_SLOW_READING_S, _JUST_AS_SLOW * repeat.first_s)


def prefix_caching_off(evidence: Evidence) -> Finding | None:
    """Source: each engine's own switch. vLLM before 0.28 leaves it off by default on hybrid models."""
    if not is_off(evidence):
        return None
    repeat = evidence.probed.repeat
    shown = f" {_describe(repeat)}" if repeat else ""
    text = f"Prefix caching is off, so each turn of a conversation reads all the earlier ones again.{shown}"
    return Finding("prefix_caching_off", text, _TURN_ON[evidence.engine.name], {PREFIX_CACHING: True})


def no_cache_hits(evidence: Evidence) -> Finding | None:
    """Source: entries on Spark Arena whose time to the first token does not fall with a cached context."""
    repeat = evidence.probed.repeat
    if not repeat or not has_missed(repeat) or is_off(evidence):
        return None
    text = f"The prefix cache does not hit. {_describe(repeat)}"
    fix = "Check that caching is on and that no chat template or proxy opens prompts with the time. Try a newer image."
    checkpoint = Checkpoint(evidence.facts)
    if evidence.speculates and (checkpoint.is_hybrid or not checkpoint.known):
        fix = f"Speculation defeats the cache on some hybrid models, so try without it. {fix}"
        return Finding("no_cache_hits", text, fix, {METHOD: NO_SPECULATION})
    return Finding("no_cache_hits", text, fix)


def _describe(repeat: Repeat) -> str:
    cached = "" if repeat.cached_tokens is None else f"{repeat.cached_tokens:,} were cached and "
    return (
        f"When a prompt of {repeat.prompt_tokens:,} tokens was sent again, {cached}the first token took "
        f"{repeat.again_s:.2f} s, against {repeat.first_s:.2f} s at first."
    )
