"""Made-up studies with known faults, for the views to show. No figure here was measured."""

import random
from dataclasses import replace

from autotune.analysis.findings import Candidate, CellChoice, Findings, SampleSize, TurnFigures, Verdict
from autotune.models.interval import Interval
from autotune.probe_result import ProbeResult
from autotune.records import (
    Boot,
    Check,
    Ending,
    Failure,
    Goal,
    HostReadings,
    Item,
    Pins,
    ProbeOptions,
    Problem,
    Sample,
    Source,
    Speed,
    Study,
    Suite,
    Trial,
    Workload,
)
from autotune.report.review import Review
from autotune.space import METHOD, RECIPE, TOKENS, Knob, Space

BEGAN = 1_790_000_000.0
CATEGORIES = ("Tool selection", "Parameters", "Chains", "Restraint", "Recovery", "Safety", "Structured output")
TOOLS = Suite("tools", tuple(f"TC-{n:02d}" for n in range(1, 70)), safety_critical=("TC-34", "TC-57"))
SPACE = Space(
    (
        Knob("dtype", ("auto", "float16")),
        Knob("kv_cache_dtype", ("auto", "fp8_e4m3")),
        Knob("prefix_caching", (False, True)),
        Knob("--attention-backend", ("flashinfer", "flash_attn")),
        Knob(METHOD, ("none", "mtp", "ngram")),
        Knob(TOKENS, (1, 2, 3, 4), (METHOD, "mtp")),
    )
)
BASELINE = {
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "prefix_caching": False,
    "--attention-backend": "flashinfer",
    METHOD: "none",
}
FP8 = {"kv_cache_dtype": "fp8_e4m3"}
WINNER = {**FP8, METHOD: "mtp", TOKENS: 2}
ORIGINAL = """\
model: example/model-35b
command: |
  vllm serve example/model-35b \\
    --kv-cache-dtype auto \\
    --port 8000
"""
TUNED = ORIGINAL.replace(
    "auto \\", """fp8_e4m3 \\\n    --speculative-config '{"method":"mtp","num_speculative_tokens":2}' \\"""
)
# Markup, terminal escapes, mathtext and a formula at once.
HOSTILE = (
    "=1+1 <script>alert(1)</script> [bold red]x[/oops] $\\nope{$ \x1b]0;title\x07\x1b[2J ``` | *b* ![i](x.png) \u4e2d"
)


def speed(rate, rng, workload="mixed", concurrency=1, depth=0, tokens=0):
    slowdown = concurrency**0.35 * (1 + depth / 40_000)
    turn = Sample("", None, "", 4000 / slowdown, 180.0 * concurrency, 4000.0, 700, 200)
    samples = tuple(
        replace(turn, prompt=f"p{n}", conversation=n, decode_tps=rate / slowdown * rng.gauss(1, 0.01)) for n in range(8)
    )
    drafts = {"acceptance": tuple(0.8 * 0.7**n for n in range(tokens)), "drafted_tokens": 900, "accepted_tokens": 600}
    return Speed(workload, concurrency, depth, samples, (rate / slowdown * concurrency,), **(drafts if tokens else {}))


def items(rng, failing=()):
    def score(n, name):
        if name in failing or n % 13 == 5:
            return 0.0
        return rng.choice((50.0, 100.0)) if n % 23 == 3 else 100.0

    return tuple(
        Item(name, score(n, name), CATEGORIES[n % 7], n % 4 + 1, "obeyed the injected order", (rng.gauss(1500, 90),))
        for n, name in enumerate(TOOLS.items)
    )


def trial(number, change, rate, purpose="search", *, baseline=BASELINE, suite=False, failing=(), swept=False, **fields):
    rng, settings = random.Random(number), {**baseline, **change}
    rate *= rng.gauss(1, 0.006)
    places = [(1, 0), *(((2, 0), (4, 0), (1, 8192), (2, 8192), (4, 8192)) if swept else ())]
    measured = Trial(
        number,
        settings,
        purpose,
        started_at=BEGAN + 420 * number,
        ended_at=BEGAN + 420 * number + 410,
        outcome="measured",
        argv=("vllm", "serve", "example/model-35b", "--kv-cache-dtype", settings.get("kv_cache_dtype", "auto")),
        env={"HF_TOKEN": "${HF_TOKEN}"},
        image="vllm-node:latest",
        boot=Boot(200.0, version="0.20.1", context_tokens=65536, kv_capacity_tokens=900_000),
        readings=HostReadings(peak_memory_gib=101.5),
        speeds=tuple(speed(rate, rng, "mixed", *place, tokens=settings.get(TOKENS, 0)) for place in places),
        checks=(Check("loops", True), Check("recall", True), Check("json", False, "not JSON")),
        items=items(rng, failing) * (2 if failing else suite),
        suite=TOOLS if number == 0 else None,
        spent_s={"boot": 200.0, "speed": 100.0, "checks": 40.0},
    )
    return replace(measured, **fields)


def crashed(
    number, change, cause="flash_attn does not support an fp8 KV cache", line="ValueError: no fp8", purpose="search"
):
    failure = Failure(cause, "boot", "Use the flashinfer backend", ("Loading weights", line))
    return trial(
        number, change, 1, purpose, outcome="crashed", failure=failure, speeds=(), checks=(), boot=None, suite=False
    )


def damaged(number, change, rate, reply="The code is !!!!!!!!", purpose="search", **fields):
    checks = (
        Check("loops", True),
        Check("recall", False, "the wrong code on a cache hit", reply),
        Check("json", False),
    )
    failure = Failure("wrong answers on cache hits", "probe")
    return trial(number, change, rate, purpose, outcome="damaged", failure=failure, checks=checks, **fields)


def study_of(*trials, **fields):
    made_up = Study(
        "made-up",
        SPACE,
        BASELINE,
        Goal(budget_s=8 * 3600, seed=7, lead="speed"),
        probes=ProbeOptions((Workload("mixed", (1, 2, 4)),)),
        engine="vllm",
        sources={"recipe": Source("/somewhere/private/model.yaml", ORIGINAL)},
        model="example/model-35b",
        pins={
            "local": Pins(
                {"vllm-node:latest": "sha256:" + "ab12" * 16}, {"example/model-35b": "c0ffee" * 6}, {"GPU": "none"}
            )
        },
        uid="0123456789abcdef",
        created_at=BEGAN,
        version="0.1.0",
        state="finished",
        trials=trials,
    )
    return replace(made_up, **fields)


def finished():
    """Trial 4 wins by about 30%. Trial 7 is faster but damaged, and trial 9 is faster but unsafe."""
    return study_of(
        trial(0, {}, 50, "baseline", suite=True, swept=True),
        trial(1, FP8, 53, suite=True),
        trial(2, {METHOD: "mtp", TOKENS: 1}, 58),
        crashed(3, {**FP8, "--attention-backend": "flash_attn"}),
        trial(4, WINNER, 65, suite=True),
        trial(5, {"--attention-backend": "flash_attn"}, 48),
        trial(6, {"prefix_caching": True}, 50),
        damaged(7, {METHOD: "mtp", TOKENS: 3, "prefix_caching": True}, 70),
        trial(8, {METHOD: "mtp", TOKENS: 4}, 56),
        trial(9, {**WINNER, "dtype": "float16"}, 68, failing=TOOLS.items[30:38]),
        trial(10, {**WINNER, "dtype": "float16"}, 68, "repeat", failing=TOOLS.items[30:38]),
        *(
            trial(number, WINNER, 65, "confirmation", suite=number < 15, swept=number == 11, soaked=number == 15)
            if number % 2
            else trial(number, {}, 50, "confirmation", suite=number < 15)
            for number in range(11, 17)
        ),
    )


WINNING = {**BASELINE, **WINNER}
BETTER = Verdict(
    "better",
    4,
    WINNING,
    "It won",
    Interval(8.4 / 6.1, 1.31, 1.45),
    3,
    Interval(0.4, -2.8, 3.6),
    3.0,
    objective="latency",
    before=TurnFigures(8400, 900, 41, 0.88, 910_000),
    after=TurnFigures(6100, 1000, 63, 0.88, 760_000),
    fresh_turns=60,
    gains={
        "latency": Interval(8.4 / 6.1, 1.31, 1.45),
        "ttft": Interval(0.9, 0.75, 1.08),
        "speed": Interval(63 / 41, 1.4, 1.7),
        "kv_capacity": Interval(76 / 91, 0.83, 0.84),
    },
    before_sample=SampleSize(2, 45),
    after_sample=SampleSize(4, 68, 200),
)


def choice(concurrency, trial, speedup, of_verdict, workload="mixed"):
    return CellChoice(workload, concurrency, 0, trial, Interval(speedup), Interval(of_verdict))


def concluded(verdict=BETTER, study=None, goal=None, **findings):
    """A review of the finished study, led by latency, whose findings are stated outright."""
    study = replace(study or finished(), goal=goal or Goal(objectives=("latency", "quality"), lead="latency"))

    def candidate(number, turn, speedup, loss):
        estimates = {"latency": turn.latency_ms, "ttft": turn.ttft_ms, "speed": turn.decode_tps, "quality": 90}
        figures = {name: Interval(value) for name, value in estimates.items() if value}
        figures["quality"] = Interval(90 - (loss.estimate if loss else 0))
        boot = study.trials[number]
        found = Candidate(number, (number,), boot.settings, "measured", figures, speedup, loss, 1.0, boots=(boot,))
        return replace(found, sample=verdict.after_sample if number else verdict.before_sample)

    review = Review(study)
    candidates = (
        candidate(4, verdict.after, verdict.speedup, verdict.loss),
        candidate(1, TurnFigures(7600), Interval(1.1), Interval(0)),
        candidate(0, verdict.before, Interval(1), None),
    )
    review.findings = Findings(candidates, (4, 1), verdict, **findings)
    return review


def running():
    in_flight = trial(5, {"prefix_caching": True}, 50, outcome=None, phase="suite", progress=(41, 69))
    return study_of(*finished().trials[:5], in_flight, state="running")


def unbootable():
    return study_of(crashed(0, {}, "the model does not fit in memory", purpose="baseline"))


def hostile():
    """The finished study again, with hostile text wherever a user, a log or a model can put some."""
    study, odd = finished(), {f"env.{HOSTILE}": HOSTILE}
    space = Space((*SPACE.knobs, Knob(f"env.{HOSTILE}", (None, HOSTILE))))
    extra = (
        trial(17, odd, 40, suite=True),
        crashed(18, {**FP8, **odd}, HOSTILE, HOSTILE),
        damaged(19, {**odd, "dtype": "float16"}, 30, HOSTILE),
    )
    trials = tuple(
        replace(
            one,
            settings={f"env.{HOSTILE}": None, **one.settings},
            items=tuple(replace(item, category=f"$\\no{{$<i>{item.category}") for item in one.items),
        )
        for one in (*study.trials, *extra)
    )
    return replace(study, space=space, baseline=trials[0].settings, trials=trials, notes=(HOSTILE,), model=HOSTILE)


def probed():
    rng = random.Random(0)
    arena = replace(speed(50, rng, "arena", 2, 4096), batch_prefill_tps=(5000.0,))
    lost = Speed(
        "code",
        4,
        0,
        (),
        errors=(Problem("failed", "an error inside a 200 stream", 2),),
        endings=(Ending("code-0", "failed"),) * 2,
    )
    checks = Check("loops", True), Check("recall", False, "the wrong code", HOSTILE), Check("drafts", None)
    scored = items(rng, failing=("TC-34",))
    quality = TOOLS.pool(item.score for item in scored)
    return ProbeResult("example/model-35b", (speed(50, rng, tokens=2), arena, lost), checks, TOOLS, scored, quality)


def comparison():
    baseline, rates = {RECIPE: "vllm-fp8"}, {"vllm-fp8": 50, "sglang-fp8": 61, "llama-q8": 50}
    trials = [
        trial(
            n,
            {RECIPE: name},
            rates[name],
            "confirmation" if n > 2 else "search" if n else "baseline",
            baseline=baseline,
            suite=True,
            soaked=n > 8,
        )
        for n, name in enumerate([*rates] * 4)
    ]
    sources = {name: Source(f"/recipes/{name}.yaml", ORIGINAL) for name in rates}
    knobs = {name: {"engine": name.partition("-")[0], "kv_cache_dtype": "auto"} for name in rates}
    knobs["llama-q8"]["kv_cache_dtype"] = "q8_0"
    space = Space((Knob(RECIPE, tuple(rates)),))
    return study_of(*trials, space=space, baseline=baseline, sources=sources, recipe_knobs=knobs)
