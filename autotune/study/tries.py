"""The owner's own ideas: put one next in line, and run the study for it if nothing else will."""

from __future__ import annotations

import time
from dataclasses import replace

from autotune.errors import InputError
from autotune.records import Study
from autotune.report.progress import Progress
from autotune.space import Settings, changes, describe, key_of
from autotune.store import StoredStudy
from autotune.study import running
from autotune.study.consent import Consent
from autotune.study.limits import for_a_try
from autotune.study.options import Options
from autotune.study.setup import settings_for_try

_LOOK_S = 0.2  # at a worker that had nothing to boot, and is about to leave or to begin an earlier try


def try_settings(stored: StoredStudy, options: Options, progress: Progress, consent: Consent) -> StoredStudy:
    study = stored.load()
    settings = _new_settings(study, options)
    for trial in study.trials:
        if trial.purpose == "try" and trial.outcome != "interrupted" and key_of(trial.settings) == key_of(settings):
            progress.say(f"That is trial {trial.number} of {study.name} already, so it is not booted again.")
            return stored

    def with_try(header: Study) -> Study:
        is_waiting = key_of(settings) in map(key_of, header.tries)
        return header if is_waiting else replace(header, tries=(*header.tries, settings))

    while stored.live_workers():
        # Under this lock no worker can decide that the study is done, so one that is still at work will see the try.
        with stored.lock("trials"):
            if stored.finished_at() != len(stored.load().trials):
                _refuse_options_of_a_run(study, options)
                stored.change(with_try)
                progress.say(f"{describe(changes(study.baseline, settings))} is next in line in {study.name}.")
                return stored
        time.sleep(_LOOK_S)
    goal = for_a_try(stored.load(), options)
    return running.take_up(stored, goal, options, progress, consent, edit=with_try, only_tries=True)


def _new_settings(study: Study, options: Options) -> Settings:
    if not options.set:
        raise InputError("Say what to try with --set KNOB=VALUE, such as --set kv_cache_dtype=fp8.")
    settings = settings_for_try(study, options.set)
    if key_of(settings) == key_of(study.baseline):
        raise InputError(f"--set: the baseline of {study.name} already has these values. Change at least one.")
    return settings


def _refuse_options_of_a_run(study: Study, options: Options) -> None:
    for option in options.given():
        if option.key not in ("set", "storage", "detach"):
            flag = option.flag.replace("_", "-")
            raise InputError(f"--{flag}: {study.name} is running, and keeps its options. Leave that one out.")
