"""`autotune ui`: a lean MLflow on loopback, and the link that opens a study's runs."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from autotune.errors import AutotuneError, InputError
from autotune.mlflow import tracking
from autotune.records import Study
from autotune.report import wording
from autotune.secrets import Secrets

_LOOPBACK = "127.0.0.1"
_USUAL_PORT = 5000
_START_S = 240.0
_STOP_S = 15.0


def serve_ui(tracking_uri: str, study: Study, *, port: int | None = None, say: Callable[[str], None]) -> None:
    """Serve until Ctrl-C or SIGTERM. A tracking server has a UI of its own, so for one this only gives the links."""
    if tracking.is_server(tracking_uri):
        parts = urlsplit(tracking_uri)
        address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        _give_links(address, _pages(tracking_uri, study), say)
        return
    port = _free_port(port)
    with suppress(KeyboardInterrupt), _signals_as_ctrl_c():
        pages = _pages(tracking_uri, study)
        say("Starting MLflow, which takes some seconds.")
        with _server(tracking_uri, port) as serve:
            _give_links(f"http://{_LOOPBACK}:{port}", pages, say)
            if "SSH_CONNECTION" in os.environ:
                say(f"On your own computer, first run: ssh -N -L {port}:{_LOOPBACK}:{port} {socket.gethostname()}")
            say("Press Ctrl-C to stop it.")
            serve()


def _pages(uri: str, study: Study) -> dict[str, str]:
    try:
        client = tracking.connect(uri)
        experiment = tracking.find_experiment(client, study)
        only_parent = f"tags.`{tracking.TRIAL_TAG}` = '{tracking.PARENT}'"
        parents = client.search_runs([experiment.experiment_id], only_parent) if experiment else []
    except Exception as error:  # every backend has its own errors
        cause = wording.clip(wording.one_line(tracking.root_cause(error)), 200)
        raise AutotuneError(Secrets().scrub(f"Cannot read MLflow at {uri}: {cause}. Check that it is up.")) from error
    if not parents:
        raise AutotuneError(Secrets().scrub(f"MLflow at {uri} has no runs of {study.name}. Run `autotune ui` again."))
    # Without the workflow type, MLflow opens on its page about traces.
    runs, workflow = f"/#/experiments/{experiment.experiment_id}/runs", "workflowType=machine_learning"
    return {
        **{name: f"{runs}?{workflow}&viewStateShareKey={key}" for key, (name, _) in tracking.VIEWS.items()},
        "Verdict, report and tuned recipe": f"{runs}/{parents[0].info.run_id}/artifacts/report.html?{workflow}",
    }


def _give_links(address: str, pages: dict[str, str], say: Callable[[str], None]) -> None:
    for title, page in pages.items():
        say(f"{title}:\n  {address}{page}")


def _free_port(wanted: int | None) -> int:
    for port in (_USUAL_PORT, 0) if wanted is None else (wanted,):
        with socket.socket() as trial, suppress(OSError, OverflowError):
            if sys.platform == "linux":  # elsewhere this would also hide a server that is listening
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((_LOOPBACK, port))
            return int(trial.getsockname()[1])
    raise InputError(f"Port {wanted} is taken or cannot be used. Give another with --port, or leave it out.")


@contextmanager
def _signals_as_ctrl_c() -> Iterator[None]:
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _server(uri: str, port: int) -> Iterator[Callable[[], None]]:
    """Start MLflow, and once it answers, yield a function that waits for as long as it runs."""
    # One worker and no job runners take 0.4 GB; the defaults take 2.6 GB from the model's memory.
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", _LOOPBACK, "--port", str(port)]
    lean = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with tempfile.TemporaryDirectory(prefix="autotune-ui-") as scratch:
        log = Path(scratch, "mlflow.log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*command, "--workers", "1"],
                env={**tracking.environment(), **lean},
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

        def serve() -> None:
            if process.wait() != 0:
                raise _failure("stopped", log)

        try:
            deadline = time.monotonic() + _START_S
            while not _answers(port):
                if process.poll() is not None:
                    raise _failure("did not start", log)
                if time.monotonic() > deadline:
                    waited = wording.duration(_START_S)
                    raise _failure(f"timed out: it gave no answer in {waited}. Try again when the machine is idle", log)
                time.sleep(0.5)
            yield serve
        finally:
            process.terminate()
            try:
                process.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _answers(port: int) -> bool:
    try:
        return httpx.get(f"http://{_LOOPBACK}:{port}/health", trust_env=False).is_success
    except httpx.HTTPError:
        return False


def _failure(event: str, log: Path) -> AutotuneError:
    ending = wording.one_line(" ".join(log.read_text(errors="replace").splitlines()[-3:]))
    quoted = f" Its log ends: {wording.clip(Secrets().scrub(ending), 400)}" if ending else ""
    return AutotuneError(f"MLflow {event}.{quoted}")
