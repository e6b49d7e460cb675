"""A study that a release stored opens whole, and is rewritten in today's format all or nothing."""

import json
import time
from dataclasses import replace

import optuna
import pytest

from autotune.analysis.conclusions import conclude
from autotune.errors import InputError
from autotune.quality.suites.divergence import unpack
from autotune.records import PROBE_REVISION
from autotune.space import METHOD, TOKENS
from autotune.store import StoredStudy, codec, find_study, migration
from autotune.study.machine import this_machine
from autotune.study.setup import launch_of
from tests.store.kills import survives
from tests.store.old_studies import DEMO, EVERY, FIXTURES, KILLED, OWN_PROMPTS, RECORDED, SCRIPTED, contents
from tests.support.postgres import running_postgres

# Converted to another shape, which the tests below check, or read by nothing any more.
RESHAPED = {"errors", "logprobs", "reading"}


def assert_holds(read, stored):
    """Records may have gained fields and filled empty ones, but have lost and changed nothing."""
    if isinstance(stored, dict):
        for key in stored.keys() - RESHAPED:
            assert_holds(read[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    elif stored not in (None, ""):
        assert read == stored


def raw_trials(address, name):
    return [trial.user_attrs["autotune"] for trial in contents(address, name)[2]]


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    """Puts an old study into either kind of database, and returns the address."""

    def put(old):
        address = old.copy_to(tmp_path)
        if request.param == "sqlite":
            return address
        url = request.getfixturevalue("postgres")
        target = url.replace("postgresql:", "postgresql+psycopg:")
        if old.name in optuna.get_all_study_names(target):
            optuna.delete_study(study_name=old.name, storage=target)
        optuna.copy_study(from_study_name=old.name, from_storage=address, to_storage=target)
        return url

    return put


@pytest.mark.parametrize("old", EVERY, ids=str)
def test_every_stored_value_of_every_trial_survives(old, tmp_path):
    address = old.copy_to(tmp_path)
    before, stored = raw_trials(address, old.name), find_study(old.name, address)
    in_memory = stored.load()

    stored.migrate()

    after, study = raw_trials(address, old.name), find_study(old.name, address).load()
    assert_holds(after, before)
    assert study == in_memory
    assert {trial["probe_revision"] for trial in after} == {old.revision}
    samples = [sample for trial in study.trials for speed in trial.speeds for sample in speed.samples]
    assert samples and all(sample.conversation is not None for sample in samples)
    assert study.goal.lead == ("speed" if old.revision == 1 else "latency")
    for trial in study.trials:
        assert launch_of(study, trial.settings).argv == trial.argv


@pytest.mark.parametrize("old", EVERY, ids=str)
def test_it_is_shown_and_reading_changes_nothing(old, tmp_path, owner):
    (folder := tmp_path / "shelf").mkdir()
    address = old.copy_to(folder)
    before = (folder / old.file).read_bytes()

    shown = json.loads(owner.read("study", "show", old.name, "--storage", address, "--json").stdout)

    assert shown["state"] == ("interrupted" if old in KILLED else "finished")
    assert [(file.name, file.read_bytes()) for file in folder.iterdir()] == [(old.file, before)]
    assert len(shown["trials"]) == len(raw_trials(address, old.name))


@pytest.mark.parametrize(("old", "trial"), [(SCRIPTED, 3), (DEMO, 4)], ids=str)
def test_a_trial_exports_as_it_did_in_its_release(old, trial, tmp_path, owner):
    exported = owner.read("study", "export", "--storage", old.copy_to(tmp_path), "--trial", trial).stdout
    texts = exported, (FIXTURES / "exports" / old.file).with_suffix(".yaml").read_text()
    ours, theirs = ([line for line in text.splitlines() if not line.startswith("#")] for text in texts)
    assert ours == theirs


@pytest.mark.parametrize("old", [OWN_PROMPTS, RECORDED], ids=str)
def test_every_trial_states_the_speculation_that_only_plain_settings_named(old, tmp_path):
    study = find_study(old.name, old.copy_to(tmp_path)).load()
    stated = {("--speculative-config" in t.argv, t.settings[METHOD], t.settings.get(TOKENS)) for t in study.trials}
    assert stated == {(True, "mtp", 2), (False, "none", None)}
    assert study.trials[0].settings == study.baseline in list(study.space.all_settings())


def test_the_owners_prompts_move_out_of_the_header(tmp_path):
    address = OWN_PROMPTS.copy_to(tmp_path)
    find_study(None, address).migrate()

    (workload,) = find_study(None, address).load().probes.workloads
    assert (workload.file, len(workload.prompts)) == ("tickets.jsonl", 6)
    assert "printer" in str(workload.prompts)
    assert "printer" not in str(optuna.load_study(study_name=None, storage=address).user_attrs)


def test_token_probabilities_are_packed(tmp_path):
    address = DEMO.copy_to(tmp_path)
    before, items = raw_trials(address, "demo")[0]["items"], find_study(None, address).load().trials[0].items
    positions = [unpack(item.packed).positions(item.category) for item in items]
    assert positions == [len(item["logprobs"]) for item in before] and min(positions) > 0


@pytest.mark.parametrize(
    ("outcome", "cause", "kind"),
    [
        ("damaged", "replies loop under load", "overlap"),
        ("damaged", "replies loop", "other"),
        ("crashed", "died under load", "other"),
        ("interrupted", "autotune failed: KeyError()", "own"),
    ],
)
def test_what_old_messages_said_becomes_data(outcome, cause, kind, tmp_path):
    document = raw_trials(SCRIPTED.copy_to(tmp_path), "scripted")[0] | {"outcome": outcome, "failure": {"cause": cause}}
    document["speeds"][0]["errors"] = ["HTTP 500", "the time cap came before one whole round"]
    trial = migration.decode_trial(document, 1)
    speed = trial.speeds[0]
    assert (trial.failure.kind, speed.cut, [error.text for error in speed.errors]) == (kind, True, ["HTTP 500"])


def test_optuna_gets_todays_directions_parameters_and_values(place):
    address = place(SCRIPTED)
    directions, _, before = contents(address, "scripted")
    stored = find_study("scripted", address)

    stored.migrate()

    new_directions, _, after = contents(address, "scripted")
    assert (len(directions), [direction.name for direction in new_directions]) == (2, ["MAXIMIZE"])
    assert [(t._trial_id, t.datetime_complete) for t in after] == [(t._trial_id, t.datetime_complete) for t in before]
    for frozen, trial in zip(after, stored.load().trials, strict=True):
        assert frozen.values == ([trial.speed] if trial.outcome == "measured" else None)
        assert frozen.params.get(f"{TOKENS}[mtp]") == trial.settings.get(TOKENS)
    assert optuna.distributions.IntDistribution(1, 2) in [t.distributions.get(f"{TOKENS}[mtp]") for t in after]


def test_a_kill_at_any_point_leaves_the_old_study_untouched(place):
    address = place(OWN_PROMPTS)
    before, kills = contents(address, OWN_PROMPTS.name), 0
    while not survives(StoredStudy.migrate, OWN_PROMPTS.name, address, 1 + 13 * kills):
        assert contents(address, OWN_PROMPTS.name) == before
        kills += 1
    assert kills >= 3
    assert f'"format": {codec.FORMAT}' in contents(address, OWN_PROMPTS.name)[1]


def test_a_study_that_an_older_worker_runs_is_read_but_not_rewritten(place):
    address = place(KILLED[1])
    theirs = optuna.load_study(study_name="killed", storage=address.replace("postgresql:", "postgresql+psycopg:"))
    theirs.set_user_attr("autotune.worker.local", theirs.user_attrs["autotune.worker.local"] | {"beat_at": time.time()})
    before, stored = contents(address, "killed"), find_study("killed", address)

    assert stored.load().state == "running"
    with pytest.raises(InputError, match=r"older autotune.*study stop killed"), stored.lock("trials"):
        stored.change(lambda study: replace(study, notes=("edited",)))
    assert contents(address, "killed") == before


@pytest.mark.parametrize("old", KILLED, ids=str)
def test_a_trial_that_a_suspended_older_worker_writes_late_keeps_its_revision(old, tmp_path):
    address = old.copy_to(tmp_path)
    late = raw_trials(address, "killed")[1] | {"number": 2}
    find_study("killed", address).migrate()

    theirs = optuna.load_study(study_name="killed", storage=address)
    theirs._storage.set_trial_user_attr(theirs.trials[2]._trial_id, "autotune", late)

    trial = find_study("killed", address).load().trials[2]
    assert (trial.outcome, trial.probe_revision) == ("measured", old.revision)


@pytest.mark.parametrize("old", KILLED, ids=str)
def test_a_killed_study_resumes_and_mixes_no_timings_of_other_prompts(old, tmp_path, owner):
    address = old.copy_to(tmp_path)
    stored = find_study("killed", address)
    before = stored.load()
    assert [trial.outcome for trial in before.trials] == ["measured", "measured", "interrupted"]
    stored.change(lambda study: replace(study, machine=this_machine(), pins={}))
    owner.script(decode_tps=300, rules=[{"when": {"speculative_method": "mtp"}, "speedup": 2}])

    owner.run("study", "resume", "killed", "--storage", address, "--trials", 5)

    after = owner.study("killed", address)
    resumed = after.trials[3:]
    assert (after.state, after.trials[:3], resumed[0].purpose) == ("finished", before.trials, "baseline")
    assert [(trial.outcome, trial.probe_revision) for trial in resumed] == [("measured", PROBE_REVISION)] * 3
    assert [bool(trial.values) for trial in contents(address, "killed")[2]] == [False] * 3 + [True] * 3
    distorted = replace(after, trials=(slowed(after.trials[0]), *after.trials[1:]))
    assert conclude(distorted).verdict == conclude(after).verdict is not None


def slowed(trial):
    def slow(sample):
        return replace(sample, decode_tps=sample.decode_tps / 9, ttft_ms=sample.ttft_ms * 9)

    return replace(trial, speeds=tuple(replace(s, samples=tuple(map(slow, s.samples))) for s in trial.speeds))
