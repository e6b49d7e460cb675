import json
import re

import pytest

from autotune.errors import InputError
from autotune.records import Workload
from autotune.study.probe_inputs import read_quality, read_workload

HELLO = ({"role": "user", "content": "Café?"},)


def workload(spec, folder):
    return read_workload(spec, relative_to=folder, origin="study.yaml")


@pytest.mark.parametrize(
    "data",
    [
        '{"prompt": "Café?"}\n'.encode(),
        '{"Prompt": "Café?"}\r\n\r\n'.encode("utf-16"),
        '# mine\n{"prompt": "Café?"},'.encode(),
        "{“prompt”: “Café?”}".encode("utf-8-sig"),
        json.dumps({"messages": HELLO}, indent=2).encode(),
        json.dumps(HELLO).encode(),
        '[{"messages": [{"role": " User ", "content": "Café?",},]},]'.encode(),
        json.dumps(["Café?"]).encode(),
        json.dumps(
            [{"conversations": [{"from": "human", "value": "Café?"}, {"from": "gpt", "value": "Yes"}]}]
        ).encode(),
    ],
)
def test_prompts_read_alike_however_they_were_saved(tmp_path, data):
    (tmp_path / "mine.jsonl").write_bytes(data)
    found = workload("mine.jsonl", tmp_path)
    assert (found.name, [prompt.messages for prompt in found.prompts]) == ("mine", [HELLO])


def test_a_mapping_sets_every_size(tmp_path):
    spec = {"name": "Long_Context", "concurrency": [1, 32], "depth": 4096, "max_tokens": 64, "time_cap": "1m30s"}
    assert workload(spec, tmp_path) == Workload("long-context", (1, 32), (4096,), None, 64, 90.0)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("chta", "Did you mean 'chat'"),
        ("gone.jsonl", "does not exist"),
        ({"name": "chat", "concurency": 2}, "Did you mean 'concurrency'"),
        ({"name": "chat", "concurrency": [1, 64]}, "from 1 to 32"),
        ({"name": "chat", "depth": -1}, "depth -1"),
        ({"name": "chat", "time_cap": "soon"}, "duration"),
        (7, "a workload is"),
    ],
)
def test_a_bad_workload_is_named_with_its_fix(tmp_path, spec, words):
    with pytest.raises(InputError, match=re.escape(words)):
        workload(spec, tmp_path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no prompts"),
        ('{"prompt": "a", "expected": "b"}\n{"prompt": oops}', "line 2 is not valid JSON"),
        ('\n{"prompt": "a"}', "line 2: there is no expected answer"),
        ('{"expected": "a"}', "there is no prompt"),
        ('{"prompt": "a", "expected": {"regex": "("}}', "regex is not valid"),
        ('{"prompt": "\\ud83d", "expected": "a"}', "surrogate"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_suite_is_named_with_its_line(tmp_path, content, words):
    (tmp_path / "suite.jsonl").write_text(content)
    with pytest.raises(InputError, match=words):
        read_quality("suite.jsonl", relative_to=tmp_path)


def test_suite_items_get_rules_and_names_of_their_own(tmp_path):
    lines = [{"id": "a", "question": "1?", "answer": 0}, {"id": "a", "prompt": "2?", "expected": "x", "match": "exact"}]
    (tmp_path / "suite.jsonl").write_text("\n".join(map(json.dumps, lines)))
    name, items = read_quality("suite.jsonl", relative_to=tmp_path)
    assert name == "suite.jsonl"
    assert [(item.name, item.expected) for item in items] == [("a", {"contains": 0}), ("a-2", {"exact": "x"})]
    assert read_quality("Tools", relative_to=tmp_path) == ("tools", ())
