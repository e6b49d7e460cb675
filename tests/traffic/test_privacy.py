import json
import re
from contextlib import closing
from dataclasses import replace

from autotune.traffic.protocols import MESSAGES
from autotune.traffic.request_log import Exchange
from tests.support.owner import AS_PROCESS, Owner
from tests.traffic.support import agent_turns, write

CANARY, SECRET = "zebrafinch", "hf_" + "q" * 30


def test_a_study_on_a_recording_says_what_it_left_out_but_shows_no_text_and_stores_no_secret(tmp_path):
    exchanges = []
    for at in range(4):
        for exchange in agent_turns(f"day{at}", 2, start=10 * at, system_chars=300, result_chars=100):
            marked = [{**one, "content": f"{CANARY} {SECRET} {one['content']}"} for one in exchange.messages]
            exchanges.append(replace(exchange, messages=marked))
    for fields, words in (({}, f"{CANARY} " * 4000), ({"metadata": {"user_id": "me"}}, "Hello")):
        exchanges.insert(0, Exchange(MESSAGES, fields, [{"role": "user", "content": words}], 1.7e9 + len(words), 1))
    write(tmp_path / "day.jsonl", exchanges)
    with closing(Owner(tmp_path)) as owner:
        owner.script(answers={CANARY: f"{CANARY} " * 60})  # a loop, so that the reply is one worth quoting
        words = ("recipe.yaml", "--space", "space.yaml", "--quick", "--quality", "fidelity", "--workload", "day.jsonl")
        runs = [owner.run("study", "start", *words, *AS_PROCESS, "--trials", 2)]
        runs += [owner.read("study", "show", *flags) for flags in ((), ("--json",))]
        for kind in ("html", "markdown", "post", "csv"):
            runs.append(owner.read("study", "report", "--format", kind, "-o", f"report.{kind}"))
        runs.append(owner.read("study", "export", "--trial", 1, "-o", "tuned.yaml"))
        study = owner.study()

    assert study.trials[0].speeds[0].flaws and CANARY not in repr(study.trials)
    shown = " ".join(runs[1].stdout.split())
    assert re.search(r"all trials: the turn did not fit in the server's context \(\d of \d+ requests: line 2\)", shown)
    assert "converted to Chat Completions, without metadata" in shown
    assert json.loads(runs[2].stdout)["trials"]
    assert not [run.args for run in runs if CANARY in run.stdout + run.stderr]
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    holders = {path.name for path, data in files.items() if CANARY.encode() in data and ".db" not in path.name}
    assert holders == {"day.jsonl", "script.json"}
    (folder,) = owner.home.glob("studies/*")
    assert [path.stat().st_mode & 0o777 for path in (owner.home / "studies.db", folder)] == [0o600, 0o700]
    assert [path.name for path, data in files.items() if SECRET.encode() in data] == ["day.jsonl"]
