import base64
import json
import math
import zlib
from dataclasses import replace

import pytest

from autotune.client import text
from autotune.quality.suites.divergence import between, kl
from autotune.records import Conversation, ProbeOptions, Workload
from autotune.trial.http_probes import HttpProbes
from tests.support.scripted_server import serve

SHIFT = 0.2  # of the scripted logits, which gives a KL of about SHIFT^2 / 2


def read(reference=None, positions=1000, speculates=False, options=None, **script):
    with serve(**script) as server:
        probes = HttpProbes(
            server.url, options or ProbeOptions(), speculates=speculates, reference_divergence=reference
        )
        return probes.divergence(positions), server.requests


def test_kl_is_exact_on_whole_distributions_and_large_on_disjoint_ones():
    even, skewed = {"a": math.log(0.5), "b": math.log(0.5)}, {"a": math.log(0.9), "b": math.log(0.1)}
    assert kl(even, skewed) == pytest.approx(0.5108, abs=1e-3)
    assert kl(even, {"c": math.log(0.9), "d": math.log(0.09)}) > 3


@pytest.mark.parametrize(
    ("script", "method", "positions"),
    [
        ({}, "prompt_logprobs", 1000),
        ({"engine": "sglang"}, "input_logprobs", 1000),
        ({"prompt_logprobs": False}, "completion", 48),
        ({"missing": ["/v1/completions"]}, "chat", 48),
    ],
)
def test_each_engine_is_read_in_its_own_way_against_the_reference(script, method, positions):
    reference, _ = read(positions=positions, **script)
    shifted, _ = read(reference, positions, logprob_shift=SHIFT, **script)
    assert (reference.method, reference.same_top) == (method, 1)
    assert reference.kl == pytest.approx(0, abs=1e-9)
    assert shifted.positions == reference.positions >= positions
    assert shifted.kl == pytest.approx(SHIFT**2 / 2, rel=0.4) and shifted.error < shifted.kl / 3
    assert shifted.same_top < 1
    assert between(shifted, reference) == shifted


def test_ten_thousand_positions_take_few_requests_and_little_room():
    found, requests = read(positions=10_000)
    assert found.positions >= 10_000 and sum("prompt_logprobs" in request for request in requests) < 50
    assert len(found.packed) < 500_000
    assert max(len(request.get("prompt", "")) for request in requests) <= 1600


def test_a_trial_reads_no_more_than_the_reference_did():
    reference, _ = read(positions=24, prompt_logprobs=False)
    found, requests = read(reference, 10_000, prompt_logprobs=False)
    assert found.positions == 24 and len(requests) < 30


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("shift", [0, SHIFT])
def test_prompt_logprobs_that_speculation_spoils_are_not_taken_for_damage(every, shift):
    reference, _ = read(positions=2000)
    found, _ = read(reference, 2000, speculates=True, spoils_prompt_logprobs_every=every, logprob_shift=shift)
    assert found.kl == pytest.approx(shift**2 / 2, rel=0.5, abs=1e-9)


def test_gross_damage_under_speculation_is_still_seen():
    reference, _ = read()
    assert read(reference, speculates=True, logprob_shift=1.5)[0].kl > 0.3


@pytest.mark.parametrize("logprobs", ["fake", "none"])
def test_a_server_without_real_logprobs_gives_no_reading(logprobs):
    assert read(logprobs=logprobs)[0] is None


def test_a_baseline_read_before_the_reference_compares_later_and_a_dropped_reading_does_not():
    baseline, plain = read(logprob_shift=SHIFT)[0], read()[0]
    assert baseline.kl == pytest.approx(0, abs=1e-9) and between(baseline, plain).kl > 0.01
    dropped = replace(plain, packed="")
    assert between(baseline, dropped).kl is None and read(dropped)[0].kl is None


def test_the_owners_contexts_are_read_and_leave_no_word_in_what_is_kept():
    prompts = tuple(
        Conversation(({"role": "user", "content": f"{text.prose(name, 900)} Signed, {name}"},))
        for name in (f"{half} {number}" for half in ("tangerine", "held-back") for number in range(4))
    )
    options = ProbeOptions((Workload("mine", prompts=prompts),))
    found, requests = read(options=options)
    assert "tangerine" in str(requests) and "held-back" not in str(requests)
    rows = b"".join(zlib.decompress(base64.b64decode(piece[2])) for piece in json.loads(found.packed)["pieces"])
    assert "tangerine" not in found.packed and not any(word in rows for word in (b"garden", b"winter", b"bridge"))
