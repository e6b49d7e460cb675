"""The flags that the server was given, and the behaviour that the script picks for them."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

SCRIPT_VARIABLE = "SCRIPTED_SERVER"  # JSON, or the path of a JSON file
_SHORT = {"-sc": "--speculative-config", "-tp": "--tensor-parallel-size", "--model-path": "--model"}


@dataclass
class Behaviour:
    # Speed
    decode_tps: float = 2000.0  # of each stream
    tps_by_kind: dict = field(default_factory=dict)  # factor on decode_tps for "copy" or "prose" replies
    slowdown_per_stream: float = 0.0  # each other running stream adds this share to a token's time
    prefill_tps: float = 500_000.0  # of uncached tokens
    chunk_tokens: int = 4
    first_chunk_tokens: int | None = None
    # With `step_ms`, each chunk is one forward pass that draws its accepted drafts, and decode_tps is not used.
    step_ms: float | None = None
    draft_cost: float = 0.08  # each drafted token adds this share to a step's time
    acceptance_by_kind: dict = field(default_factory=dict)  # factor on the odds of acceptance, for "copy" or "prose"
    text_luck: float = 0.0  # the spread of the log odds between texts; other numerics write another text
    compiles_s: float = 0.0  # a pause within the first reply of several chunks, as when Triton compiles a kernel
    reply_tokens: int = 2000  # where prose stops by itself
    # The model
    context_tokens: int = 32768  # unless a flag says otherwise
    shared_context: bool = False  # a request fails if another is running, as when llama.cpp's one context is full
    thinking_tokens: int = 0
    thinking_switch: bool = True  # whether enable_thinking=false is obeyed
    thinking_field: str | None = None  # "content" writes <think> tags; the default is the engine's field
    tools: bool = True
    answers: dict = field(default_factory=dict)  # text in the last message -> reply
    acceptance: tuple = (0.8, 0.6, 0.45, 0.3, 0.2, 0.15, 0.1, 0.05)  # by position; [] is a dead drafter
    sampled_acceptance: tuple | None = None  # in its place, unless a request says temperature 0
    block_tokens: int = 16
    kv_tokens: int = 1_197_336
    vision: bool = False  # it names the colour of an image; otherwise an image gets HTTP 400
    preempts_every: int | None = None  # requests, as the counters tell
    forces: dict = field(default_factory=dict)  # knobs that it sets by itself, whatever the flags say
    # Keys that hold instead for a request with this trait: "image", "thinking", "schema" or "tools" (several are joined
    # by "+"), a number of prompt tokens that it exceeds, or "~" and some text of its prompt.
    on: dict = field(default_factory=dict)
    # What the API offers
    models: tuple = ()  # more models to list
    missing: tuple = ()  # paths that answer 404
    rejects: tuple = ()  # request fields that answer 400
    usage: str = "continuous"  # "final" ignores continuous_usage_stats; "none" gives no figures
    cache_salt: bool = True
    lists_context: bool = True
    logprobs: str = "real"  # "fake" says 0.0 with no alternatives; "none" leaves them out
    logprob_shift: float = 0.0  # noise on the logits; KL is about shift^2 / 2
    prompt_logprobs: bool = True  # or SGLang's input logprobs
    spoils_prompt_logprobs_every: int | None = None  # as MTP does
    help: str = ""  # what --help prints
    # Faults at boot
    boot_s: float = 0.0
    boot_log: str = ""
    crash: str | None = None  # printed before exiting with `exit_code`
    exit_code: int = 1
    hang_at_boot: bool = False
    # Faults under load
    die_after_requests: int | None = None
    die_at_streams: int | None = None
    death_log: str = "RuntimeError: CUDA error: an illegal memory access was encountered"
    dying_s: float = 0.0  # between closing its port and writing death_log
    out_of_memory_at_streams: int | None = None  # it logs that and lives on, but fails every request from then on
    stall_after_requests: int | None = None  # healthy, and silent
    stall_on: str | None = None  # the same, for prompts that hold this text
    keepalive: bool = False  # a stalled stream still sends comments and empty chunks
    # "error" (inside a 200), "http_400", "http_500", "no_answer", "empty", "runaway", "cut", "flood"
    fault: str | None = None
    fault_every: int = 1
    # Silent damage
    loops: bool = False
    garbage: bool = False
    junk: str | None = None  # one of model.JUNK, in place of every answer
    forgets: bool = False
    doubled_brace: bool = False  # JSON opens with {{
    loops_after_streams: int | None = None  # from the moment that this many ran at once
    overlap_damage: str | None = None  # one of model.JUNK, which a reply turns to once another runs beside it
    overlap_damage_every: int = 1
    overlap_damage_from_tokens: int = 0  # shorter prompts are spared
    schema_whitespace: bool = False  # whitespace to the token limit, under response_format
    cache_damage: bool = False  # wrong recall on a cache hit that follows another prefix
    cache_never_hits: bool = False
    copy_damage: bool = False
    tool_damage: bool = False
    json_damage: bool = False
    record: str | None = None  # a file that gains one JSON line for each boot: argv, env, pid


class Flags:
    """A command line, read as the engine reads it. `argv` starts after `vllm serve` or the module's name."""

    def __init__(self, engine, argv):
        self.engine, self.argv, self.values = engine, argv, {}
        self.forced = {}
        words = list(argv)
        while words:
            word = words.pop(0)
            if not word.startswith("-"):
                self.values.setdefault("--model", word)
                continue
            name, has_value, value = word.partition("=")
            if not has_value:
                takes_next = words and not (words[0].startswith("-") and not words[0][1:2].isdigit())
                value = words.pop(0) if takes_next else True
            head, dot, key = name.partition(".")
            head = _SHORT.get(head, head).replace("_", "-")
            if head.startswith("--no-"):
                head, value = "--" + head[5:], False
            self.values[head + dot + key] = value

    def get(self, name, default=None):
        return self.values.get(name, default)

    @property
    def model(self):
        return self.get("--served-model-name") or self.get("--model", "fake/model")

    @property
    def server_args(self):
        """As SGLang logs and serves them."""
        given = {name.lstrip("-").replace("-", "_"): value for name, value in self.values.items()}
        defaults = {"dtype": "auto", "kv_cache_dtype": "auto", "disable_radix_cache": False}
        return {"model_path": given.pop("model", None), **defaults, "speculative_algorithm": None, **given}

    @property
    def knobs(self):
        """The five named knobs, and the token count."""
        method, tokens = self._sglang_speculation() if self.engine == "sglang" else self._vllm_speculation()
        return {
            "dtype": self.get("--dtype", "auto"),
            "kv_cache_dtype": self.get("--kv-cache-dtype", "auto"),
            "prefix_caching": self.get("--enable-prefix-caching", not self.get("--disable-radix-cache")),
            "speculative_method": method or "none",
            "num_speculative_tokens": int(tokens or 1) if method else 0,
            **self.forced,
        }

    def _vllm_speculation(self):
        dotted = {k.partition(".")[2]: v for k, v in self.values.items() if k.startswith("--speculative-config.")}
        config = dotted or json.loads(self.get("--speculative-config", "{}"))
        method = config.get("method") or self.get("--spec-method") or ("draft_model" if config else None)
        method = "mtp" if method and method.endswith("_mtp") else method
        return method, config.get("num_speculative_tokens") or self.get("--spec-tokens")

    def _sglang_speculation(self):
        method = str(self.get("--speculative-algorithm", "")).lower()
        drafts = int(self.get("--speculative-num-draft-tokens", 4))
        return {"nextn": "mtp"}.get(method, method), drafts - 1


def load_script():
    text = os.environ.get(SCRIPT_VARIABLE, "{}")
    return json.loads(text if text.lstrip().startswith("{") else Path(text).read_text())


def behaviour_for(script, flags):
    """The script's own keys, then those of each rule whose `when` matches, in order.

    A `when` names knobs, `--flags` or `env.NAME`s. Its values are compared as text; a list means any of
    them, null means absent, and "fp8" equals "fp8_e4m3". A rule's `speedup` multiplies decode_tps.
    """
    chosen = {key: value for key, value in script.items() if key != "rules"}
    facts = {**flags.values, **flags.knobs, **{f"env.{name}": value for name, value in os.environ.items()}}
    for rule in script.get("rules", ()):
        if all(_matches(facts.get(name), wanted) for name, wanted in rule.get("when", {}).items()):
            chosen.update({key: value for key, value in rule.items() if key not in ("when", "speedup")})
            chosen["decode_tps"] = chosen.get("decode_tps", Behaviour.decode_tps) * rule.get("speedup", 1)
    behaviour = Behaviour(**chosen)
    flags.forced = behaviour.forces
    length = str(flags.get("--max-model-len") or flags.get("--context-length"))
    if length.isdigit():
        behaviour.context_tokens = int(length)
    return behaviour


def _matches(found, wanted):
    def spelling(value):
        return str(value).lower().replace("fp8_e4m3", "fp8")

    return spelling(found) in map(spelling, wanted if isinstance(wanted, list) else [wanted])
