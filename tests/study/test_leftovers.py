from autotune.records import LOCAL, LaunchOptions, Pins, Study
from autotune.space import Space
from autotune.study.leftovers import remove_leftovers
from autotune.study.machine import this_machine


def test_only_the_studys_own_untrusted_kernels_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    caches = tmp_path / ".cache/autotune/compile"
    for name in ("untrusted-mine", "untrusted-other", "shared"):
        (caches / name / "triton").mkdir(parents=True)
    options, said = LaunchOptions(untrusted=True), []
    study = Study("s", Space(()), {}, launch=options, pins={LOCAL: Pins()}, uid="mine", machine=this_machine())

    remove_leftovers(study, said.append)

    assert (sorted(path.name for path in caches.iterdir()), said) == (["shared", "untrusted-other"], [])
