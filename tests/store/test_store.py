import itertools
import math
import tracemalloc
from dataclasses import replace

import optuna
import pytest

from autotune.analysis.rescoring import against_reference
from autotune.errors import InputError
from autotune.quality.suites.divergence import Reading, pack
from autotune.records import Check, Conversation, Item, ProbeOptions, Sample, Speed, Study, Suite, Trial, Turn, Workload
from autotune.space import Exclusion, Knob, Space, key_of
from autotune.store import Store, find_study, list_studies, workers
from autotune.store.header import HEADER
from autotune.study.loop import run_trials
from tests.store.kills import survives
from tests.study import bench
from tests.support.postgres import PASSWORD, running_postgres

STRIDE = 17  # between the writes at which a study is killed; 1 tries them all
KNOBS = (Knob("--x", (True, 1, 1.5, "1", None)), Knob("n", (1, 2), when=("--x", "1")))
STUDY = Study("one", Space(KNOBS, (Exclusion({"--x": None}, "why"),)), {"--x": True})
MEASURED = Trial(0, {"--x": True}, "baseline", outcome="measured", speeds=(Speed("chat", 1, 0, (Sample("a", 5.0),)),))


@pytest.fixture(params=["sqlite", "postgres"])
def address(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "odd name?.db")
    else:
        with running_postgres() as url:
            yield url


def add(stored, trial):
    stored.load()
    stored.begin(replace(trial, outcome=None))
    stored.seal(trial)


def test_a_study_comes_back_whole_and_without_secrets(address, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    stored = Store.open(address).create(STUDY)
    item = Item("a", None, detail="\0", turn_ms=(math.inf,))
    add(stored, first := replace(MEASURED, items=(item,)))
    reply = "cut off \ud83d from-the-environment"
    add(stored, Trial(1, {"--x": 1}, "search", outcome="damaged", checks=(Check("loops", False, reply=reply),)))

    study = find_study(None, address).load()

    assert (repr(study.space), study.trials[0]) == (repr(STUDY.space), first)
    assert key_of(study.trials[1].settings) == '{"--x": 1}'
    assert study.trials[1].checks[0].reply == "cut off ? ${HF_TOKEN}"
    assert PASSWORD not in (stored.folder / "storage.json").read_text()
    with pytest.raises(InputError, match="already a study named 'one'"):
        Store.open(address).create(STUDY)


def test_a_worker_on_another_machine_is_dead_once_its_heartbeat_stops(address, monkeypatch, tmp_path):
    stored = Store.open(address).create(STUDY)
    with stored.working_on("spark") as worker:
        stored.begin(replace(MEASURED, host="spark", outcome=None))
        monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "another-machine"))
        afar = find_study("one", address)
        assert (afar.load().state, afar.load().trials[0].outcome, stored.beat(worker)) == ("running", None, False)
        afar.ask_to_stop(*afar.live_workers())
        assert stored.beat(worker)

        monkeypatch.setattr(workers, "GRACE_S", 0)

        assert (afar.load().state, afar.load().trials[0].outcome) == ("interrupted", "interrupted")
        assert stored.load().state == "running"


def test_the_latest_study_is_found_in_whichever_database_holds_it(tmp_path):
    Store.open().create(STUDY)
    Store.open(str(tmp_path / "other.db")).create(replace(STUDY, name="two"))
    assert (find_study().name, find_study("one").name) == ("two", "one")
    (tmp_path / "other.db").unlink()
    studies, problems = list_studies()
    assert ([stored.name for stored in studies], len(problems)) == (["one"], 1)


def test_other_optuna_studies_are_left_alone_but_a_half_made_one_is_replaced(tmp_path):
    url = f"sqlite:///{tmp_path}/shared.db"
    optuna.create_study(study_name="theirs", storage=url).optimize(lambda trial: 1.0, n_trials=1)
    optuna.create_study(study_name="one", storage=url)
    Store.open(url).create(STUDY)
    assert list(Store.open(url).names()) == ["one"]
    with pytest.raises(InputError, match="already a study"):
        Store.open(url).create(replace(STUDY, name="theirs"))


def test_a_study_from_a_later_release_asks_for_an_upgrade(home):
    Store.open().create(STUDY)
    optuna.load_study(study_name="one", storage=f"sqlite:///{home}/studies.db").set_user_attr(HEADER, {"format": 99})
    with pytest.raises(InputError, match="Upgrade autotune"):
        find_study()


def test_the_store_keeps_raw_scores_and_what_rescoring_needs():
    stored = Store.in_memory().create(replace(STUDY, plain={"--x": "plain"}))
    odds = [{"a": math.log(p), "b": math.log(1 - p)} for p in (0.2, 0.9)]
    packed = [pack(Reading.of({("completion", "text"): [top]})) for top in odds]
    suite = Suite("fidelity", ("text",), geometric=True)
    add(stored, replace(MEASURED, suite=suite, items=(Item("text", 100.0, packed=packed[0]),)))
    plain = replace(MEASURED, number=1, settings={"--x": "plain"}, purpose="reference")

    add(stored, replace(plain, items=(Item("text", 100.0, packed=packed[1]),)))

    divergence = 0.9 * math.log(0.9 / 0.2) + 0.1 * math.log(0.1 / 0.8)
    assert stored.load().trials[0].items[0].score == 100
    scores = [trial.items[0].score for trial in against_reference(stored.load()).trials]
    assert scores == pytest.approx([100 * math.exp(-divergence), 100], abs=0.1)


def test_the_owners_prompts_come_back_but_are_no_part_of_the_header(tmp_path, monkeypatch):
    address = str(tmp_path / "studies.db")
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    turn = Turn({"temperature": 0.6}, messages=({"role": "user", "content": "my words from-the-environment"},))
    probes = ProbeOptions((Workload("day", prompts=(Conversation((), turns=(turn,)),)), Workload("chat")))
    Store.open(address).create(replace(STUDY, probes=probes)).change(lambda study: replace(study, notes=("edited",)))

    stored = find_study(None, address)

    day, chat = stored.load().probes.workloads
    assert (day.prompts[0].turns[0].messages[0]["content"], chat.prompts) == ("my words ${HF_TOKEN}", ())
    assert "my words" not in str(optuna.load_study(study_name="one", storage=stored.database.storage).user_attrs)


def test_after_a_kill_between_any_two_writes_the_study_resumes_with_no_trial_lost_or_doubled(address):
    def work(stored):
        with stored.working_on("spark"):
            run_trials(stored, machine := bench.Bench({}), machine)

    store = Store.open(address)
    work(whole := store.create(bench.STUDY))
    expected, kills = [trial.settings for trial in whole.load().trials], 0
    for writes in itertools.count(1, STRIDE):
        stored = store.create(replace(bench.STUDY, name=f"killed-{writes}"))
        if survives(work, stored.name, address, writes):
            break
        kills += 1
        measured = [trial for trial in stored.load().trials if trial.outcome == "measured"]
        work(stored)
        study = stored.load()
        theirs = optuna.load_study(study_name=stored.name, storage=stored.database.storage).trials
        assert [trial.params for trial in theirs] == [trial.settings for trial in study.trials]
        assert all(trial.state.is_finished() for trial in theirs)
        assert all(trial == study.trials[trial.number] for trial in measured)
        booted = [trial.settings for trial in study.trials if trial.outcome == "measured"]
        assert (study.state, study.notes, len(set(map(key_of, booted)))) == ("finished", (), len(expected))
    assert kills > 3


def test_an_image_is_stored_once_and_read_only_when_it_is_asked_for(tmp_path):
    address, images = tmp_path / "studies.db", {f"digest{n}": str(n) * 1_000_000 for n in range(8)}
    prompts = (Conversation(({"role": "user", "content": "What is on the screen?"},)),)
    workloads = tuple(Workload(name, prompts=prompts, images=images) for name in ("monday", "tuesday"))
    Store.open(str(address)).create(replace(STUDY, probes=ProbeOptions(workloads)))

    tracemalloc.start()
    stored = find_study(None, str(address))
    stored.change(lambda study: replace(study, notes=("edited",)))
    monday, tuesday = stored.load().probes.workloads
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak_bytes < 2_000_000 and address.stat().st_size < 9_000_000
    assert dict(monday.images) == dict(tuesday.images) == images
