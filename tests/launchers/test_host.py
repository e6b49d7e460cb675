"""Memory, the GPU, compile caches, the lock and `doctor`, with the process launcher and a scripted nvidia-smi."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from autotune.errors import AutotuneError, HostUnavailable, InputError, ServerDied, ServerFault
from autotune.hosts import memory
from autotune.hosts.agent import jobs, machine
from autotune.hosts.context import HostContext
from autotune.hosts.doctor import doctor
from autotune.hosts.host import open_host
from autotune.launch import Mod
from autotune.launchers import model_facts
from autotune.records import LOCAL, LaunchOptions, ModelFacts
from autotune.secrets import Secrets
from tests.support.needs import need


def give_gpu(bench, *, sample="[N/A], [N/A], [N/A], [N/A]", apps=""):
    answers = {"memory.total": "NVIDIA GB10, 580.95, [N/A]", "temperature": sample, "compute-apps": apps}
    cases = "".join(f"*{word}*) echo '{answer}';; " for word, answer in answers.items())
    bench.program("nvidia-smi", f'case "$1" in {cases}esac')


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("87, 1200, 96, 0x0000000000000020", (87, 1200, True)),
        ("41, 208, 0, 0x0000000000000001", (41, None, False)),
        ("[N/A], [N/A], [N/A], [N/A]", (None, None, False)),
    ],
)
def test_readings_are_what_nvidia_smi_gives(bench, sample, expected):
    give_gpu(bench, sample=sample)
    with bench.serve(bench.open(), bench.launch()) as served:
        pass
    readings = served.readings()
    assert (readings.max_temperature_c, readings.min_clock_mhz, readings.throttled) == expected


@pytest.mark.parametrize("used", ["90000", "[N/A]"])
def test_another_server_that_holds_the_memory_is_named(bench, used):
    give_gpu(bench, apps=f"4194000, VLLM::EngineCore, {used}")
    launcher = bench.open()
    with pytest.raises(InputError, match=r"VLLM::EngineCore \(pid 4194000"):
        launcher.prepare([bench.launch()], None)
    with pytest.raises(HostUnavailable, match="VLLM::EngineCore"), bench.serve(launcher, bench.launch()):
        pass
    assert {found.name: found.status for found in doctor(LOCAL)}["memory"] == "fail"


def test_a_desktop_on_the_gpu_is_no_rival(bench):
    give_gpu(bench, apps="4194000, /usr/bin/gnome-shell, 300")
    assert bench.open().prepare([bench.launch()], None).machine["gpu"] == "NVIDIA GB10"


class ScriptedMemory:
    """A host whose MemAvailable goes through `levels` and stays at the last."""

    gpu = None

    def __init__(self, *levels):
        self.levels = list(levels)

    def call(self, function, *args):
        if function is not machine.memory:
            return []
        return {"total_gib": 120, "available_gib": self.levels.pop(0) if len(self.levels) > 1 else self.levels[0]}


@pytest.mark.parametrize(("peak_gib", "unread"), [(90, [110]), (0.3, [60, 110, 110])])
def test_a_boot_waits_for_the_last_trials_memory_and_no_one_elses(peak_gib, unread):
    host = ScriptedMemory(110)
    recovery = memory.MemoryRecovery(HostContext(host, LaunchOptions(), Secrets()))
    recovery.wait(None, lambda: None)
    recovery.last_peak_gib, host.levels = peak_gib, [20, 40, 60, 110, 110]
    recovery.wait(None, lambda: None)
    assert host.levels == unread


def test_memory_that_never_comes_back_is_not_waited_for_for_ever(monkeypatch):
    monkeypatch.setattr(memory, "STEADY_S", 0.1)
    host, said = ScriptedMemory(110, 110, 80), []
    recovery = memory.MemoryRecovery(HostContext(host, LaunchOptions(), Secrets(), tell=said.append))
    recovery.wait(None, lambda: None)
    recovery.last_peak_gib = 90
    recovery.wait(None, lambda: None)
    assert "30 GiB less" in said[-1]


def test_a_stale_compile_cache_gets_one_boot_on_an_empty_one_which_is_then_kept(bench):
    stale = {"when": {"env.VLLM_CACHE_ROOT": None}, "crash": "AssertionError: expected size 7==9, stride 1"}
    launcher = bench.open()
    for crashes in (1, 0):
        with bench.serve(launcher, bench.launch(script={"rules": [stale]})):
            pass
        assert bench.log.read_text().count("\nAssertionError") == crashes
    always = bench.launch(
        script={"crash": "AssertionError: expected size 7==9, stride 1", "record": str(bench.folder / "boots")}
    )
    with pytest.raises(ServerDied, match="expected size"), bench.serve(launcher, always):
        pass
    assert len((bench.folder / "boots").read_text().splitlines()) == 2


def test_a_cold_start_memory_failure_gets_one_more_boot_and_no_third(bench):
    full, boots = "ValueError: No available memory for the cache blocks.", bench.folder / "boots"
    once = f'[ -e {bench.folder}/warm ] || {{ touch {bench.folder}/warm; echo "{full}"; exit 1; }}; '
    launcher = bench.open()
    with bench.serve(launcher, bench.launch(shell_before=once)) as served:
        assert served.alive()
    always = bench.launch(script={"crash": full, "record": str(boots)})
    with pytest.raises(ServerDied, match="No available memory"), bench.serve(launcher, always):
        pass
    assert len(boots.read_text().splitlines()) == 2


def test_values_that_have_booted_are_not_blamed(bench):
    launcher, crash = bench.open(), {"crash": "RuntimeError: For FP8 input, output must have dtype BF16"}
    fp8 = ("--kv-cache-dtype", "fp8")
    with bench.serve(launcher, bench.launch(*fp8)):
        pass
    for flags, blames in [(("--dtype", "float16"), ("dtype", "kv_cache_dtype")), ((), ())]:
        with pytest.raises(ServerDied) as death, bench.serve(launcher, bench.launch(*fp8, *flags, script=crash)):
            pass
        assert death.value.failure.blames == blames


def test_a_server_that_dies_slowly_is_heard_to_its_end(bench):
    script = {"die_after_requests": 0, "death_log": "going"}
    slowly = 'slowly() { "$@"; sleep 2; echo "RuntimeError: its last words"; exit 1; }; slowly '
    recipe = bench.launch(script=script, shell_before=slowly)
    with pytest.raises(ServerDied, match="its last words"), bench.serve(bench.open(), recipe) as served:
        with pytest.raises(httpx.HTTPError):
            request = {"model": "org/model", "messages": [{"role": "user", "content": "hi"}]}
            httpx.post(f"{served.url}/v1/chat/completions", json=request)
        raise ServerFault("the server stopped answering")


def test_a_server_that_stays_up_out_of_memory_has_crashed(bench):
    load, logged = bench.folder / "load", "RuntimeError: Decode out of memory. Try to lower your batch size."
    recipe = bench.launch(shell_before=f'(until [ -e {load} ]; do sleep 0.02; done; echo "{logged}") & ')
    with pytest.raises(ServerDied) as death, bench.serve(bench.open(), recipe) as served:
        served.note_streams(16)
        load.touch()
        while f"\n{logged}" not in bench.log.read_text():
            served.boot()
    assert death.value.failure.cause == f"{logged[:-1]} (at 16 streams)"


def test_a_trials_port_leaves_room_for_sglangs_second():
    assert all(machine.free_port() + 10000 < 32768 for _ in range(50))


@pytest.mark.parametrize("in_a_venv", [False, True])
def test_a_changed_engine_is_refused_as_a_changed_image_is(bench, monkeypatch, in_a_venv):
    package, programs = bench.folder / "packages/vllm", bench.folder / ("venv" if in_a_venv else "bin")
    package.mkdir(parents=True)
    programs.mkdir(exist_ok=True)
    (package / "__init__.py").write_text("version = 1\n")
    (programs / "vllm").write_text(f"#!{sys.executable}\nimport vllm\n")
    (programs / "vllm").chmod(0o755)
    (programs / "activate").write_text(f"PATH={programs}:$PATH\n")
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    launcher = bench.open()
    recipe = bench.launch(shell_before=f"cd {programs} && source ./activate && exec " if in_a_venv else "")
    pins = launcher.prepare([recipe], None)
    assert launcher.prepare([recipe], pins) == pins
    (package / "__init__.py").write_text("version = 2\n")
    with pytest.raises(InputError, match="the engine that `vllm` runs has changed"):
        launcher.prepare([recipe], pins)
    assert launcher.prepare([recipe], replace(pins, contents={})).contents  # a study of the first release


def test_a_revision_is_named_only_once_the_server_would_load_another(bench):
    bench.cache_model()
    launcher = bench.open()
    launcher.prepare([bench.launch()], None)
    for moved in (False, True):
        with bench.serve(launcher, bench.launch()):
            assert (f"--revision {'a' * 40}" in bench.log.read_text()) == moved
        if not moved:
            bench.cache_model(commit="b" * 40)


def test_a_taken_port_is_the_machines_fault(bench):
    recipe = bench.launch(script={"crash": "OSError: [Errno 98] Address already in use"})
    with pytest.raises(HostUnavailable, match="already in use"), bench.serve(bench.open(), recipe):
        pass


def test_too_little_memory_is_the_settings_fault_only_if_they_keep_asking_for_more(bench):
    launcher, crash = bench.open(), {"crash": "ValueError: Free memory is less than desired GPU memory utilization"}
    with bench.serve(launcher, bench.launch("--gpu-memory-utilization", "0.7")):
        pass
    for share, error in [("0.7", HostUnavailable)] * 2 + [("0.99", HostUnavailable), ("0.99", ServerDied)]:
        with pytest.raises(error), bench.serve(launcher, bench.launch("--gpu-memory-utilization", share, script=crash)):
            pass


def test_a_stall_in_a_live_server_is_the_settings_fault(bench):
    with pytest.raises(ServerDied, match="no token"), bench.serve(bench.open(), bench.launch()):
        raise ServerFault("stalled: no token for 120 s")


def test_an_endless_log_neither_fills_the_disk_nor_holds_up_the_limit(bench):
    launcher = bench.open(boot_timeout_s=1)
    with pytest.raises(ServerDied, match="timed out"), bench.serve(launcher, bench.launch(shell_before="yes spam; ")):
        pass
    assert bench.log.stat().st_size < 4_000_000


def test_children_that_left_the_process_group_are_removed_too(bench):
    recipe = bench.launch(shell_before=f"(setsid sleep 600 & echo $! > {bench.folder}/pid); ")
    with bench.serve(bench.open(), recipe):
        pid = int((bench.folder / "pid").read_text())
        assert machine.process(pid)
    assert not machine.process(pid)


def test_a_pid_that_another_process_now_has_is_left_alone(bench):
    launcher = bench.open()
    folder = Path(jobs.folder_of(f"autotune-0-{bench.uid}"))
    folder.mkdir()
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as bystander:
        (folder / "owner").write_text(json.dumps({"autotune.study": bench.uid}))
        (folder / "leader").write_text(json.dumps({"pid": bystander.pid, "started": 1, "boot": machine.boot_id()}))
        launcher.clean_up()
        survived = bystander.poll() is None
        bystander.kill()
    assert survived and not folder.exists()


def test_the_process_launcher_says_what_it_lacks_and_what_it_skips(bench):
    launcher = bench.open()
    with pytest.raises(InputError, match="absent-server is not on the PATH"):
        launcher.prepare([bench.launch(argv=("absent-server",))], None)
    launcher.prepare([bench.launch(image="absent", mods=(Mod("mods/fix", None),))], None)
    assert any("does not apply: mod mods/fix" in line for line in bench.said)


def test_relative_paths_mean_the_same_after_a_resume_elsewhere(bench, monkeypatch):
    for folder in (bench.folder, bench.home):
        monkeypatch.chdir(folder)
        with bench.serve(bench.open(), bench.launch(shell_before="pwd -P; ")):
            pass
        bench.stack.close()
        assert f"\n{bench.folder}\n" in bench.log.read_text()


def test_two_names_for_one_gpu_share_its_lock(bench, sshd):
    give_gpu(bench)
    bench.open(host="spark-a")
    with pytest.raises(AutotuneError, match=f"process {os.getpid()} .*study {bench.uid}"):
        bench.open(host="spark-b")


def test_a_lost_link_frees_the_lock_and_a_new_one_takes_it_again(bench, sshd):
    bench.open(host="spark-a")
    first = bench.host
    sshd.drop_links()
    assert first.boot_id() == machine.boot_id()
    assert {found.name: found.status for found in doctor("spark-a")}["lock"] == "warn"
    sshd.drop_links()
    bench.open(host="spark-a")
    with pytest.raises(HostUnavailable, match="Another autotune"):
        first.boot_id()


@pytest.mark.parametrize("name", ["-oProxyCommand=true", "spark; true", "", "a b"])
def test_a_destination_is_never_an_option_or_shell(name):
    with pytest.raises(InputError, match="not an ssh destination"), open_host(name):
        pass


def test_doctor_says_how_to_fix_a_link(bench, sshd):
    sshd.stop()
    (found,) = doctor("spark-a")
    assert (found.name, found.status) == ("ssh", "fail") and "refused" in found.detail and "ssh spark-a" in found.fix


def test_model_facts_come_from_the_hosts_cache_or_folder(bench):
    snapshot = bench.cache_model()
    expected = ModelFacts({"model_type": "llama"}, ("config.json", "model.safetensors"), size_bytes=len("weights"))
    mounted = bench.launch(model="/m", style="docker", docker_flags=(("--volume", f"{snapshot}:/m:ro"),))
    with open_host(LOCAL) as host:
        assert [model_facts(host, launch) for launch in (bench.launch(), mounted)] == [expected] * 2
        assert model_facts(host, bench.launch(model="org/absent")) == ModelFacts()


def test_checkpoint_pages_leave_the_page_cache_before_a_boot(bench):
    need(shutil.which("fincore"), "fincore")
    weights = bench.cache_model() / "model.safetensors"
    with weights.open("wb") as file:
        file.write(bytes(1 << 20))
        os.fsync(file.fileno())

    def cached_pages():
        return int(subprocess.run(["fincore", "-no", "PAGES", weights], capture_output=True, check=True).stdout)

    before = cached_pages()
    with bench.serve(bench.open(), bench.launch()):
        assert before > 0 == cached_pages()
