import json

import pytest

from autotune.cells import Cell, joined
from autotune.records import ProbeOptions
from autotune.trial.http_probes import HttpProbes
from tests.support.llama import running_llama
from tests.traffic.session import KEY, Session
from tests.traffic.support import Recorder, load


def test_a_session_of_real_sdks_is_recorded_and_its_replay_hits_the_cache_as_it_did(tmp_path):
    path = tmp_path / "day.jsonl"
    with running_llama("-np", "1") as url, Recorder(url, path) as recorder:
        session = Session(recorder.url, system="You help a town's works office. " * 8, turns=2, reply_tokens=8)
        for number, converse in enumerate((session.chat, session.responses, session.messages)):
            converse(number)
        summary, _ = recorder.ctrl_c()

    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(line["prompt_tokens"], line["cached_tokens"], line["reply_tokens"]) for line in lines] == session.counts
    assert [line["conversation"] for line in lines] == [1, 1, 2, 2, 3, 3]
    assert KEY not in path.read_text()
    assert "6 turns in 3 conversations" in summary and f"did serve {session.hit_rate:.0%}" in summary

    workload = load(path)
    with running_llama("-np", "1") as url, HttpProbes(url, ProbeOptions((workload,), quick=True)) as probes:
        speed = joined([probes.converse(Cell(workload, 1), [number], within_s=300) for number in range(3)])
    assert speed.replies == 6
    assert not [error for error in speed.errors if error.kind == "converted"]
    assert speed.cache_hit_rate == pytest.approx(session.hit_rate, abs=0.05)
