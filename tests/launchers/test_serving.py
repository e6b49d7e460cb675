"""Promises that hold for the docker and process launchers alike, here and over ssh."""

import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import pytest

from autotune.errors import AutotuneError, HostUnavailable, ServerDied, ServerFault
from autotune.hosts.agent import jobs, machine
from autotune.hosts.host import open_host
from autotune.launchers import ask
from autotune.records import LOCAL, LaunchOptions
from autotune.secrets import Secrets
from tests.support.images import docker_client

TOKEN = "a-private-value-123"


@pytest.fixture(params=["process", "docker"])
def kind(request):
    return request.param


@pytest.fixture
def launch(bench, kind):
    return bench.boxed if kind == "docker" else bench.launch


def leftovers(bench):
    found = [name for name, owner in jobs.owners().items() if owner.get("autotune.study") == bench.uid]
    if docker_client():
        found += docker_client().api.containers(all=True, filters={"label": f"autotune.study={bench.uid}"})
    return found + [one for one in machine.processes() if bench.uid in (machine.read(f"/proc/{one.pid}/cmdline") or "")]


def listening_addresses(port):
    rows = [line.split() for name in ("tcp", "tcp6") for line in (machine.read(f"/proc/net/{name}") or "").splitlines()]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")}


@pytest.mark.parametrize("remote", [False, True])
def test_a_server_answers_on_loopback_only_and_leaves_nothing(bench, kind, launch, remote, request):
    if remote:
        request.getfixturevalue("sshd")
    launcher = bench.open(kind, "spark-a" if remote else "local")
    recipe = launch("--served-model-name", bench.uid)
    launcher.prepare([recipe], None)
    with bench.serve(launcher, recipe) as served:
        assert httpx.get(f"{served.url}/v1/models").json()["data"][0]["id"] == bench.uid
        assert listening_addresses(httpx.URL(served.url).port) == {"0100007F"}
        assert served.alive() and served.boot().seconds > 0 and leftovers(bench)
    assert not served.alive() and not leftovers(bench)
    assert listening_addresses(httpx.URL(served.url).port) == set()


def test_a_crash_names_its_cause_and_no_secret(bench, kind, launch):
    launcher = bench.open(kind, secrets={"HF_TOKEN": TOKEN})
    recipe = launch(
        script={"crash": "ValueError: No valid attention backend found"},
        shell_before='echo "using $HF_TOKEN"; ',
        secrets=("HF_TOKEN",),
    )
    with pytest.raises(ServerDied) as death, bench.serve(launcher, recipe):
        pass
    failure = death.value.failure
    assert (failure.cause, failure.phase) == ("ValueError: No valid attention backend found", "boot")
    assert "--attention-backend" in failure.advice
    assert "using ${HF_TOKEN}" in bench.log.read_text() and TOKEN not in bench.log.read_text() + repr(failure)
    assert not leftovers(bench)


def test_a_dead_server_is_seen_though_its_shell_lives_on(bench, kind, launch):
    recipe = launch(script={"crash": "RuntimeError: broken"}, shell_after=" & sleep 600")
    with pytest.raises(ServerDied, match="RuntimeError: broken"), bench.serve(bench.open(kind), recipe):
        pass
    assert not leftovers(bench)


def test_a_death_under_the_probes_is_the_settings_fault(bench, kind, launch):
    launcher = bench.open(kind)
    with pytest.raises(ServerDied) as death, bench.serve(launcher, launch(script={"die_after_requests": 0})) as served:
        with pytest.raises(httpx.HTTPError):
            request = {"model": "org/model", "messages": [{"role": "user", "content": "hi"}]}
            httpx.post(f"{served.url}/v1/chat/completions", json=request)
        raise ServerFault("the server hung up")
    assert "illegal memory access" in death.value.failure.cause and death.value.failure.phase == "probe"


def test_a_silent_boot_ends_at_the_limit(bench, kind, launch):
    launcher = bench.open(kind, boot_timeout_s=1)
    with (
        pytest.raises(ServerDied, match="not ready in 1 s"),
        bench.serve(launcher, launch(script={"hang_at_boot": True})),
    ):
        pass
    assert not leftovers(bench)


@pytest.mark.parametrize("delay_s", [0.02, 0.15])
def test_ctrl_c_at_any_point_leaves_nothing(bench, kind, launch, delay_s):
    launcher, recipe = bench.open(kind), launch("--served-model-name", bench.uid, script={"hang_at_boot": True})
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(delay_s, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with bench.serve(launcher, recipe):
            pass
    time.sleep(0.3)
    assert not leftovers(bench)


def test_abort_from_another_thread_removes_the_server(bench, kind, launch):
    launcher, recipe = bench.open(kind), launch(script={"hang_at_boot": True})
    aborter = threading.Timer(1.0, launcher.abort)
    aborter.start()
    with pytest.raises(HostUnavailable, match="stopped"), bench.serve(launcher, recipe):
        pass
    aborter.join()
    assert not leftovers(bench)


WORKER = """
import pickle, sys, time
from pathlib import Path
from autotune.hosts.host import open_host
from autotune.launchers import open_launcher
from autotune.secrets import Secrets
options, uid, launch, folder = pickle.loads(bytes.fromhex(sys.stdin.readline()))
with open_host(options.hosts[0]) as host:
    with open_launcher(host, options, study_uid=uid, state_dir=folder, secrets=Secrets(), say=str) as launcher:
        with launcher.serve(launch, trial=0, log=folder / "worker.log") as served:
            print(served.url, flush=True)
            time.sleep(600)
"""


def test_kill_9_frees_the_lock_and_the_tunnel_and_clean_up_takes_only_the_orphan(bench, kind, launch, sshd):
    job = (LaunchOptions(kind, ("spark-a",)), bench.uid, launch("--served-model-name", bench.uid), bench.folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WORKER], **pipes) as worker:
        try:
            print(pickle.dumps(job).hex(), file=worker.stdin, flush=True)
            url = worker.stdout.readline().strip()
            with pytest.raises(AutotuneError, match=f"process {worker.pid} "):
                bench.open(kind, "spark-a")
            bench.open(kind, "spark-b").clean_up()
            assert httpx.get(f"{url}/health").is_success
        finally:
            os.kill(worker.pid, signal.SIGKILL)
    successor = bench.open(kind, "spark-a")
    assert leftovers(bench)
    assert listening_addresses(httpx.URL(url).port) == set()
    successor.clean_up()
    assert not leftovers(bench) and not list(Path("/tmp").glob(f"autotune-ssh-{worker.pid}-*"))


def test_a_boot_survives_a_dropped_link_and_a_probe_is_not_blamed_for_one(bench, kind, launch, sshd):
    launcher = bench.open(kind, "spark-a")

    gate = bench.home / ".cache/huggingface/gate"  # in a folder that a container gets too

    def drop_during_boot():
        while not (bench.log.exists() and "\nstarting\n" in bench.log.read_text()):
            time.sleep(0.05)
        sshd.drop_links()
        gate.mkdir(parents=True)

    threading.Thread(target=drop_during_boot, daemon=True).start()
    recipe = launch(shell_before="echo starting; until [ -e ~/.cache/huggingface/gate ]; do sleep 0.05; done; ")
    with pytest.raises(HostUnavailable, match="dropped"), bench.serve(launcher, recipe) as served:
        assert bench.host.connections == 2 and httpx.get(f"{served.url}/health").is_success
        sshd.drop_links()
        raise ServerFault("the server hung up")
    assert not leftovers(bench) and bench.log.read_text().count("\nstarting\n") == 1


def test_the_watchdog_kills_a_server_while_the_link_is_down(bench, kind, launch, sshd):
    floor_gib = machine.memory()["available_gib"] - 1.5
    hog = "import time; time.sleep(2); held = [(bytes([1]) * 2**27, time.sleep(0.03)) for _ in range(40)]"
    recipe = launch(shell_before=f"python3 -c '{hog}' & ")
    launcher = bench.open(kind, "spark-a", memory_floor_gib=floor_gib)
    with pytest.raises(ServerDied, match="watchdog"), bench.serve(launcher, recipe):
        sshd.stop()
        (job,) = (name for name, owner in jobs.owners().items() if owner.get("autotune.study") == bench.uid)
        deadline = time.monotonic() + 60
        while "starved_at_gib" not in jobs.state(job)["extremes"] and time.monotonic() < deadline:
            time.sleep(0.1)
        sshd.start()
        raise ServerFault("the server hung up")


def test_a_command_runs_in_place_of_the_server_and_all_of_its_output_comes_back(bench, kind, launch):
    flags = [f"--flag-{number}" for number in range(3000)]
    recipe = launch(script={"hang_at_boot": True}, env={"FIRST": "from-the-recipe"})
    program = "import os; print(os.environ['FIRST'], *(f'--flag-{n}' for n in range(3000)), sep='\\n')"
    with open_host(LOCAL) as host:
        answer = functools.partial(ask, host, recipe, options=LaunchOptions(kind), secrets=Secrets())
        assert answer(["python3", "-c", program]).split() == ["from-the-recipe", *flags]
        assert answer(["vllm", "serve", "--help=all"]).startswith("usage: vllm serve")
        assert ask(host, bench.launch(image="absent"), ["absent"], LaunchOptions(kind), Secrets()) == ""


def test_only_the_compile_cache_of_other_drafts_is_kept_apart_from_the_owners(bench, kind, launch):
    owners = bench.home / ".cache/vllm"
    for name in ("torch_compile_cache", "flashinfer_autotune_cache"):
        (owners / name).mkdir(parents=True)
        (owners / name / "warm").touch()
    script = 'cd "${VLLM_CACHE_ROOT:-$HOME/.cache/vllm}"; echo sees */warm; exit 1'
    look = ("sh", "-c", script, "serve", "org/model", "--spec-method", "mtp")
    baseline, other = (launch(argv=(*look, "--spec-tokens", tokens)) for tokens in "23")
    launcher = bench.open(kind)
    launcher.prepare([baseline], None)
    for recipe, seen in [(baseline, " torch_compile_cache/warm"), (other, "")]:
        with pytest.raises(ServerDied), bench.serve(launcher, recipe):
            pass
        assert f"\nsees flashinfer_autotune_cache/warm{seen}\n" in bench.log.read_text()


IMPATIENT = """
import os, pickle, signal, sys, threading, time
from autotune.errors import HostUnavailable
from autotune.hosts.host import open_host
from autotune.launchers import open_launcher
from autotune.secrets import Secrets
options, uid, launch, folder = pickle.loads(bytes.fromhex(sys.argv[1]))
def trial():
    try:
        with launcher.serve(launch, trial=0, log=folder / "worker.log"):
            pass
    except HostUnavailable:
        pass
def interrupt():
    while True:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.02)
with open_host("local") as host:
    with open_launcher(host, options, study_uid=uid, state_dir=folder, secrets=Secrets(), say=str) as launcher:
        threading.Thread(target=trial, daemon=True).start()
        while not (folder / "worker.log").exists() or "vllm serve" not in (folder / "worker.log").read_text():
            time.sleep(0.01)
        threading.Thread(target=interrupt, daemon=True).start()
        time.sleep(600)
"""


def test_ctrl_c_again_and_again_while_a_server_starts_leaves_nothing(bench, kind, launch):
    job = (LaunchOptions(kind), bench.uid, launch(script={"hang_at_boot": True}), bench.folder)
    bench.stack.callback(bench._sweep, job[0], {"study_uid": bench.uid, "state_dir": bench.folder})
    ended = subprocess.run([sys.executable, "-c", IMPATIENT, pickle.dumps(job).hex()], capture_output=True, text=True)
    assert "KeyboardInterrupt" in ended.stderr and not leftovers(bench)
