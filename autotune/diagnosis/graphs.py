"""Rules for CUDA graphs that are off, or that were captured for other batch sizes than the server runs.

A decode step holds streams x (drafts + 1) tokens, and is padded to the next captured size.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from autotune.diagnosis.evidence import Evidence
from autotune.engines.named import first
from autotune.engines.values import flat, json_object
from autotune.records import Finding
from autotune.space import TOKENS, Settings, Value, spell

# By engine: a knob, the values of it that turn graphs off, and the value that turns them on again.
_SWITCHES: dict[str, tuple[tuple[str, str, Value], ...]] = {
    "vllm": (
        ("--enforce-eager", "true", False),
        ("--compilation-config.cudagraph_mode", "none|0", None),
        ("--optimization-level", "0", None),
    ),
    "sglang": (
        ("--disable-cuda-graph", "true", False),
        ("--disable-decode-cuda-graph", "true", False),
        ("--cuda-graph-backend-decode", "disabled", None),
    ),
    "llama_cpp": (("env.GGML_CUDA_DISABLE_GRAPHS", ".*", None),),
}
_SIZES = ("--cudagraph-capture-sizes", "--compilation-config.cudagraph_capture_sizes")
_LARGEST = ("--max-cudagraph-capture-size", "--compilation-config.max_cudagraph_capture_size")
_DEFAULT_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 1025, 16))  # vLLM's, as far as its largest size
_DEFAULT_LARGEST = 512
_FEW_SEATS, _USUAL_STREAMS = 64, 8  # an owner who sets so few seats means to fill them, and this many are assumed


def eager(evidence: Evidence) -> Finding | None:
    """Source: the engines' own switches, and the configuration that vLLM logs and SGLang serves."""
    effect = "No CUDA graphs are captured, so each step starts its kernels one by one"
    if switch := _switched_off(evidence, evidence.flag):
        words, knobs = switch
        return Finding("eager", f"{effect}: it runs with {words}.", f"Remove {words}.", knobs)
    if switch := _switched_off(evidence, _said_by_the_server(evidence).get):
        words, knobs = switch
        text = f"{effect}: the server says that {words} is on."
        return Finding("eager", text, f"Remove {words} from its command or its config file.", knobs)
    if re.search(r"device_config=cuda.*'cudagraph_mode': <CUDAGraphMode\.NONE", evidence.log):
        fix = "Look for the warning in the log that says why; the attention backend is a common reason."
        return Finding("eager", f"{effect}: the log gives cudagraph_mode as NONE.", fix)
    return None


def _switched_off(evidence: Evidence, value_of: Callable[[str], Value]) -> tuple[str, Settings] | None:
    """Return the words that turn graphs off, and the knob that turns them on again."""
    for knob, off, on in _SWITCHES.get(evidence.engine.name, ()):
        value = value_of(knob)
        if value is not None and re.fullmatch(off, spell(value), re.IGNORECASE):
            return knob if value is True else f"{knob.removeprefix('env.')}={value}", {knob: on}
    return None


def _said_by_the_server(evidence: Evidence) -> Settings:
    page = evidence.pages.get("/server_info") or evidence.pages.get("/get_server_info") or ""
    stated = json_object(page) or {}
    flags = {f"--{key.replace('_', '-')}": flat(value) for key, value in stated.items()}
    in_vllm = {"--enforce-eager": "enforce_eager=True" in evidence.log + page}
    return in_vllm if stated.get("device") == "cpu" else {**flags, **in_vllm}


def graph_sizes(evidence: Evidence) -> Finding | None:
    """Source: how vLLM rounds its capture sizes for speculation, and drops those that exceed its seats."""
    if eager(evidence) or not (sizes := _logged_sizes(evidence) or _stated_sizes(evidence)):
        return None
    width = _draft_count(evidence) + 1
    usable = _usable(sizes, width)
    if width > 1 and evidence.seats:
        usable = [size for size in usable if size <= evidence.seats * width]
    for streams in _streams(evidence):
        step = streams * width
        padded = min((size for size in usable if size >= step), default=None)
        if padded is None or padded >= 2 * step:
            found = f"the next graph holds {padded}" if padded else f"the largest graph holds {max(usable, default=0)}"
            text = f"With {streams} at once, a step holds {step} tokens, and {found}."
            fix = matched_sizes(evidence) or _covering(evidence)
            flags = (f"remove {knob}" if value is None else f"set {knob} {value}" for knob, value in fix.items())
            return Finding("graph_sizes", text, f"To match them, {' and '.join(flags)}.", fix)
    return None


def matched_sizes(evidence: Evidence) -> Settings:
    """Return the knobs that give a graph to every step that the server may run; none if each has one already."""
    stated = _stated_sizes(evidence)
    if evidence.engine.name != "vllm":
        return _covering(evidence) if stated and max(stated) < max(_steps(evidence))[0] else {}
    sizes = stated or [size for size in _DEFAULT_SIZES if size <= _DEFAULT_LARGEST]
    if all(step in _usable(sizes, width) for step, width in _steps(evidence)):
        return {}
    return _covering(evidence)


def _covering(evidence: Evidence) -> Settings:
    steps = {step for step, _ in _steps(evidence)}
    if evidence.engine.name != "vllm":
        if listed := _numbers(evidence.flag("--cuda-graph-bs")):
            return {
                _as_written(evidence, "--cuda-graph-bs"): " ".join(map(str, sorted({*listed, *_streams(evidence)})))
            }
        return {_as_written(evidence, "--cuda-graph-max-bs"): max(_streams(evidence))}
    knob = next(filter(evidence.flag, _SIZES), _SIZES[0])
    # Other steps, such as those that read a prompt, keep the recipe's own sizes, or else get the powers of two.
    largest = max(_stated_sizes(evidence), default=_DEFAULT_LARGEST)
    others = _numbers(evidence.flag(knob)) or [2**power for power in range(largest.bit_length())]
    sizes = sorted({*others, *steps})
    value = " ".join(map(str, sizes)) if knob == _SIZES[0] else str(sizes).replace(" ", "")
    # vLLM refuses a largest size that is not the last in the list.
    return {knob: value, **dict.fromkeys(filter(evidence.flag, _LARGEST))}


def _as_written(evidence: Evidence, flag: str) -> str:
    """Return the launch's own spelling of a flag, since SGLang 1.0 refuses the earlier ones."""
    return (evidence.launch and evidence.engine.arguments(evidence.launch).spelling(flag)) or flag


def _steps(evidence: Evidence) -> set[tuple[int, int]]:
    """Return the tokens in each step that matters, with the tokens that one stream has in it."""
    counts = {_draft_count(evidence), *evidence.draft_counts} if evidence.engine.name == "vllm" else {0}
    steps = {(streams * (count + 1), count + 1) for streams in _streams(evidence) for count in counts}
    return {(step, width) for step, width in steps if step <= _DEFAULT_SIZES[-1]}


def _streams(evidence: Evidence) -> list[int]:
    seats = evidence.seats
    if evidence.streams:
        return sorted({1, *evidence.streams, *(min(streams, seats or streams) for streams in evidence.streams)})
    seen = max((counters.running or 0 for counters in evidence.load), default=0)
    meant = min(seats, _USUAL_STREAMS) if seats and seats <= _FEW_SEATS else 1
    return sorted({*range(1, meant + 1), seen or 1})


def _draft_count(evidence: Evidence) -> int:
    """Return the drafts that count toward a graph's size. SGLang's sizes are in requests."""
    count = evidence.boot.resolved.get(TOKENS) or (evidence.speculation and evidence.speculation.tokens)
    return count if isinstance(count, int) and evidence.engine.name == "vllm" else 0


def _usable(sizes: Iterable[int], width: int) -> list[int]:
    """Round each size up to whole streams, and drop those that then exceed the largest, as vLLM does."""
    sizes = list(sizes)
    rounded = {-(-size // width) * width for size in sizes}
    return sorted(size for size in rounded if size <= max(sizes))


def _stated_sizes(evidence: Evidence) -> list[int]:
    if evidence.engine.name == "sglang":
        largest = _numbers(evidence.flag("--cuda-graph-max-bs"))
        return _numbers(evidence.flag("--cuda-graph-bs")) or list(range(1, max(largest, default=0) + 1))
    if evidence.engine.name != "vllm":
        return []
    listed, largest = (_numbers(next(filter(None, map(evidence.flag, knobs)), None)) for knobs in (_SIZES, _LARGEST))
    return listed or [size for size in _DEFAULT_SIZES if size <= max(largest, default=0)]


def _logged_sizes(evidence: Evidence) -> list[int]:
    return _numbers(first(r"LLM engine .* with config:.*'cudagraph_capture_sizes': \[([\d, ]*)\]", evidence.log))


def _numbers(value: Value) -> list[int]:
    return [int(number) for number in re.findall(r"\b[1-9]\d{0,4}\b", str(value))]
