"""The real MLflow UI in a real browser."""

import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from autotune.errors import AutotuneError, InputError
from autotune.mlflow.sync import Experiment, sync
from autotune.mlflow.ui import serve_ui
from autotune.report.review import Review
from tests.report import studies
from tests.report.browser import open_page

SERVE = """
import functools, sys
from autotune.mlflow.ui import serve_ui
from tests.report import studies
serve_ui(sys.argv[1], studies.finished(), port=int(sys.argv[2]), say=functools.partial(print, flush=True))
"""
PATIENCE_MS = 120_000


@contextmanager
def bound_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture(scope="module")
def links(tmp_path_factory, blank_mlflow):
    """Leaving this also shows that SIGTERM stops the server cleanly."""
    home = tmp_path_factory.mktemp("home") / "Application Support"
    home.mkdir()
    uri = f"sqlite:///{shutil.copy(blank_mlflow, home / 'mlflow.db')}"
    sync(studies.finished(), (studies.ORIGINAL, studies.TUNED), uri=uri, home=home, folder=home / "study")
    with bound_port() as port:
        command = [sys.executable, "-c", SERVE, uri, str(port)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while "Ctrl-C" not in said and (line := process.stdout.readline()):
                said += line
            yield re.findall(r"http://\S+", said)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def trial_numbers(page):
    """Of the run table, from the top."""
    names = page.locator(".ag-row a").filter(has_text=re.compile(r"^\W*\d+: "))
    names.first.wait_for()
    placed = names.evaluate_all(
        "links => links.map(a => [a.getBoundingClientRect().top, +a.textContent.match(/\\d+/)])"
    )
    return [number for _, number in sorted(placed)]


def test_a_person_can_sort_by_speed_compare_two_trials_see_the_front_and_read_the_verdict(links):
    study = studies.finished()
    by_speed = [trial.number for trial in sorted(study.trials, key=lambda trial: -(trial.speed or 0))]
    front, trials, report = links
    with open_page(1500) as page:
        page.goto(trials)
        expect(page.get_by_role("button", name="Sort: decode_tps")).to_be_visible(timeout=PATIENCE_MS)
        assert trial_numbers(page)[:10] == by_speed[:10]

        for name in (re.compile("^\u2605 4: "), re.compile("^0: ")):
            page.locator(".ag-row", has=page.get_by_text(name)).locator(".ag-checkbox-input").check()
        page.get_by_role("button", name="Compare", exact=True).click()
        expect(page.locator("tr", has_text="kv_cache_dtype").filter(has_text="auto")).to_contain_text(
            "fp8_e4m3", timeout=PATIENCE_MS
        )

        page.goto(front)
        expect(page.get_by_test_id("search-box")).to_have_value("tags.first_page = 'true'", timeout=PATIENCE_MS)
        members = {0, 4, *Review(study).findings.front}
        page.get_by_text(f"{len(members)} matching run").wait_for()
        assert sorted(trial_numbers(page)) == sorted(members)

        page.goto(report)
        expect(page.frame_locator("iframe").locator(".lead")).to_contain_text("Use trial 4", timeout=PATIENCE_MS)
        page.get_by_role("tab", name="Overview").click()
        expect(page.locator("strong", has_text="Use trial 4")).to_be_visible(timeout=PATIENCE_MS)


def test_a_tracking_server_takes_the_runs_and_only_links_are_printed_without_its_password(links, home):
    address = links[0].partition("/#")[0]
    study, said = replace(studies.unbootable(), name="remote", uid="f" * 16), []

    uri = address.replace("//", "//me:hunter2@")
    Experiment(Review(study), uri, home).write_runs(None)
    serve_ui(uri, study, say=said.append)

    assert f"{address}/#/experiments/2/runs?workflowType=machine_learning" in said[0]
    assert "hunter2" not in "".join(said)
    assert not (home / "mlflow.db").exists()


def test_a_port_that_is_taken_is_bad_input(home):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(InputError, match="is taken"):
        serve_ui(f"sqlite:///{home}/mlflow.db", studies.finished(), port=server.getsockname()[1], say=print)


def test_a_tracking_server_that_is_down_is_named():
    with bound_port() as port, pytest.raises(AutotuneError, match=f"{port}: Connection refused"):
        serve_ui(f"http://127.0.0.1:{port}", studies.finished(), say=print)
