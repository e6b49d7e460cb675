"""What joins a space because of this recipe, this host and this workload."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from autotune.engines.checkpoint import Checkpoint
from autotune.engines.named import DTYPE, KV_DTYPE, method_name
from autotune.errors import InputError
from autotune.records import Goal, ProbeOptions, Workload
from autotune.space import DRAFTER, METHOD, NO_SPECULATION, TOKENS, looks_up
from autotune.spaces.builder import SpaceBuilder
from autotune.spaces.file import Choices, SpaceFile
from autotune.spaces.relatives import Relative

# Near its peak the curve is flatter than the noise, so the steps grow with the count.
_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128)
# An MTP or EAGLE token costs 0.1-0.2 of a step, so more than this cannot pay. A block's tokens cost a tenth of that.
_MOST_STEPWISE, _MOST_IN_A_BLOCK = 16, 32
_SAMPLED = "probabilistic"
_STEPWISE = ("mtp", "eagle", "eagle3", "draft_model")
_SHORTEST_DFLASH = 8  # the smallest block that its drafters are trained for
_LONG_PROMPT_TOKENS = 4096  # twice vLLM's smallest default batch, so that the batch's size changes how it is read
_FEWEST_SEQUENCES = 4  # the soak and the usual sweep send as many at once
# Capacity is sought up to about this many streams, where a target names no concurrency.
_STREAMS_OF_A_TARGET = 32
_PROMPT_TOKENS = {"agent": 8000, "long-context": 10_000}  # of the shipped workloads whose prompts are all long
_CHARS_PER_TOKEN = 4  # of English and code


@dataclass(frozen=True)
class Prospects:
    """Where gains may lie, besides what the recipe says."""

    streams: int = 1  # the most at which speed is asked for
    prompt_tokens: int = 0  # of the longer prompts
    samples: bool = False  # whether replies are sampled, and not greedy
    drafters: tuple[Relative, ...] = ()  # those on the host's disk that fit the model
    added: tuple[Relative, ...] = ()  # by the user, so they join any space


def prospects_of(probes: ProbeOptions, goal: Goal) -> Prospects:
    """Work out what the workloads that the user named ask of the server."""
    workloads, temperature = probes.workloads, probes.temperature
    unnamed = _STREAMS_OF_A_TARGET if goal.targets else 1
    streams = max(max(workload.concurrency or (workload.usual_concurrency or 1, unnamed)) for workload in workloads)
    if "throughput" in goal.objectives:
        streams = max(streams, _FEWEST_SEQUENCES)  # it is measured with several
    samples = not all(map(_is_greedy, workloads)) if temperature is None else temperature > 0
    return Prospects(streams, max(map(_prompt_tokens, workloads)), samples)


def _is_greedy(workload: Workload) -> bool:
    """Tell whether every conversation was recorded at temperature 0. Any other takes the server's default."""
    openings = [talk.turns[0].fields if talk.turns else {} for talk in workload.prompts]
    return bool(openings) and all(fields.get("temperature") == 0 for fields in openings)


def _prompt_tokens(workload: Workload) -> int:
    """Estimate the length from which the longest quarter of a workload's prompts begins."""
    if workload.prompts:
        lengths = sorted(len(str((talk.messages, talk.turns))) for talk in workload.prompts)
        own = lengths[len(lengths) * 3 // 4] // _CHARS_PER_TOKEN
    else:
        own = workload.prompt_tokens or _PROMPT_TOKENS.get(workload.name, 0)
    return own + max(workload.depth, default=0)


def widened(asked: SpaceFile, builder: SpaceBuilder, prospects: Prospects) -> SpaceFile:
    """Add to a shipped space what only the recipe, the host and the workload can tell."""
    knobs = dict(asked.knobs)
    if KV_DTYPE in knobs:
        sixteen_bits = builder.engine.plain(builder.launch, builder.facts)[KV_DTYPE]
        knobs[KV_DTYPE] = Choices(tuple(sixteen_bits if v == "auto" else v for v in knobs[KV_DTYPE].values))
    if DTYPE in knobs:
        knobs[DTYPE] = replace(knobs[DTYPE], once=("float16",))  # nobody has found a gain in it
    if asked.shipped == "default":
        knobs |= _batching(builder, prospects)
    asked = replace(asked, knobs=knobs)
    return _with_speculation(asked, builder, prospects) if METHOD in knobs else asked


def _with_speculation(asked: SpaceFile, builder: SpaceBuilder, prospects: Prospects) -> SpaceFile:
    own = builder.engine.speculation(builder.launch)
    if own and own.method not in asked.under_method and (own.tokens or own.has_draft_model):
        asked = _with_details(asked, own.method, {TOKENS: _counts_around(own.method, own.tokens)})
    for drafter in (*prospects.drafters, *prospects.added):
        if drafter.method:
            asked = _with_drafter(asked, builder, drafter)
    sampling = builder.engine.draft_sampling() if prospects.samples else None
    for method, details in asked.under_method.items():
        if TOKENS in details:
            own_count = own.tokens if own and own.method == method else None
            asked = _with_details(asked, method, {TOKENS: _extensible(method, details[TOKENS], own_count)})
        if sampling and not looks_up(method):
            # Left out, the knob is greedy; where the recipe states that, its own value joins instead.
            states_greedy = builder.own(sampling, method) not in (None, _SAMPLED)
            asked = _with_details(
                asked, method, {sampling: Choices((_SAMPLED,) if states_greedy else (None, _SAMPLED))}
            )
    return asked


def with_additions(asked: SpaceFile, builder: SpaceBuilder, added: Iterable[Relative]) -> SpaceFile:
    """Add to any space the drafters and checkpoints that the user named."""
    for relative in added:
        if relative.method is None:
            models = asked.knobs.get("model", Choices(())).values
            asked = replace(asked, knobs={**asked.knobs, "model": Choices((*models, relative.name))})
            if quantisation := builder.engine.arguments(builder.launch).text("--quantization"):
                builder.notes.append(f"Your recipe's --quantization {quantisation} also applies to {relative.name}.")
        elif builder.engine.has_named_knobs:
            asked = _with_drafter(asked, builder, relative)
        else:
            raise InputError(f"--drafter: autotune does not know how {builder.engine.name!r} takes a drafter.")
    return asked


def _with_details(asked: SpaceFile, method: str, details: dict[str, Choices]) -> SpaceFile:
    return replace(
        asked, under_method={**asked.under_method, method: {**asked.under_method.get(method, {}), **details}}
    )


def _with_drafter(asked: SpaceFile, builder: SpaceBuilder, drafter: Relative) -> SpaceFile:
    method = drafter.method or NO_SPECULATION
    methods = asked.knobs.get(METHOD, Choices(())).values
    if method not in map(method_name, methods):
        asked = replace(asked, knobs={**asked.knobs, METHOD: Choices((*methods, method))})
    details = {**asked.knobs, **asked.under_method.get(method, {})}
    drafters = details.get(DRAFTER, Choices(())).values
    if method == "mtp" and not drafters and Checkpoint(builder.facts).mtp_layers:
        drafters = (None,)
    more = {DRAFTER: Choices(tuple(dict.fromkeys((*drafters, drafter.name))))}
    if TOKENS not in details:
        more[TOKENS] = _counts_around(method, drafter.tokens)
    return _with_details(asked, method, more)


def _counts_around(method: str, tokens: int | None) -> Choices:
    """Choose the first token counts to try, from the one that the recipe has or that the drafter was trained for."""
    if method == "dspark":
        # vLLM refuses less than the drafter's block, and anything more but a multiple of it. Blocks hold 5 to 8.
        tokens = tokens or 7
        block = tokens // 2 if tokens >= 10 and tokens % 2 == 0 else tokens
        return Choices((block, 2 * block))
    centre = max(tokens or 0, _SHORTEST_DFLASH) if method == "dflash" else tokens or 4
    # A drafter is trained for a block of some size, so a count that is already long is only shortened at first.
    shares = (0.25, 0.5, 0.75, 1, 1.5) if centre <= 8 else (0.25, 0.5, 0.75, 1)
    return Choices(tuple(dict.fromkeys(max(1, round(centre * share)) for share in shares)))


def _extensible(method: str, counts: Choices, own: int | None) -> Choices:
    """Give `counts` the further ones on either side, which the search adds while the best lies at an edge."""
    listed = [count for count in (*counts.values, own) if isinstance(count, int)]
    low, high = min(listed), max(listed)
    if method == "dspark":
        return replace(counts, beyond=(high + low,))  # one block more
    most = _MOST_STEPWISE if method in _STEPWISE else max(_MOST_IN_A_BLOCK, 2 * high)
    beyond = tuple(count for count in _COUNTS if low / 4 <= count < low or high < count <= most)
    return replace(counts, beyond=beyond)


def _batching(builder: SpaceBuilder, prospects: Prospects) -> dict[str, Choices]:
    batching = builder.engine.batching
    if not batching or (prospects.streams == 1 and prospects.prompt_tokens < _LONG_PROMPT_TOKENS):
        return {}
    knobs: dict[str, Choices] = {}
    if not builder.is_set(batching.tokens_flag):
        knobs[batching.tokens_flag] = Choices(batching.tokens, beyond=batching.more_tokens)
    if batching.sequences_flag and not builder.is_set(batching.sequences_flag):
        enough = max(_FEWEST_SEQUENCES, 2 ** math.ceil(math.log2(prospects.streams)))
        # Fewer seats than the recipe's would queue requests that it serves today. An engine's default has plenty.
        own = builder.own(batching.sequences_flag)
        if more := tuple(seats for seats in (enough, 2 * enough) if isinstance(own, int) and seats > own):
            knobs[batching.sequences_flag] = Choices(more)
    return knobs
