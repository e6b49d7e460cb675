"""What counts as a disturbed trial, and the readings that it is judged from."""

import os
import subprocess
import sys
from collections import deque

import pytest

from autotune.hosts.agent import load, machine, watchdog
from autotune.hosts.disturbance import IGNORE_CPU_VARIABLE, UsualLoad
from autotune.hosts.doctor import doctor
from autotune.records import LOCAL


@pytest.fixture(autouse=True)
def watching_the_cpu(monkeypatch):
    monkeypatch.delenv(IGNORE_CPU_VARIABLE, raising=False)


def cpu(others, cores=20, server=1.0):
    return {"cpu": {"cores": cores, "others": others, "server": server, "busiest": "cc1plus"}}


def gpu(percent):
    return {"gpu": {"percent": percent, "programs": {"7": "comfyui"}}}


def clock(mhz):
    return {"lasting_clock_mhz": mhz}


@pytest.mark.parametrize(
    ("trials", "disturbed"),
    [
        ([cpu(1), cpu(2.5), cpu(17), cpu(17), cpu(1)], [2, 3]),
        ([cpu(8), cpu(9), cpu(7), cpu(16)], [0, 3]),  # a host that is always busy
        ([cpu(0.3, cores=2), cpu(1.2, cores=2), cpu(1.2, cores=2, server=0.05)], [1]),
        ([gpu(None), gpu(3), gpu(50)], [2]),
        ([{**gpu(None), "gpu_newcomer": "comfyui"}, {**gpu(0), "gpu_newcomer": "comfyui"}], [0]),
        ([clock(2400), clock(2100), clock(800), clock(2400)], [2]),
        ([clock(800), clock(810)], [0]),  # stuck all along, so the trials compare
        ([{}, {}], []),
    ],
)
def test_a_trial_is_disturbed_by_what_goes_beyond_the_hosts_usual(trials, disturbed):
    usual, found = UsualLoad(), []
    for number, extremes in enumerate(trials):
        if usual.disturbance(extremes):
            found.append(number)
        usual = usual.after(extremes)
    assert found == disturbed


def test_the_sentence_names_each_disturbance_and_the_cpu_can_be_ignored(monkeypatch):
    extremes = cpu(17) | clock(800)
    assert UsualLoad().disturbance(extremes) == (
        "Other programs took 17.0 of 20 CPU cores, chiefly cc1plus; the busy GPU ran at only 800 MHz."
    )
    monkeypatch.setenv(IGNORE_CPU_VARIABLE, "1")
    assert UsualLoad().disturbance(extremes) == "The busy GPU ran at only 800 MHz."


def test_the_servers_and_autotunes_own_work_is_not_other_programs():
    def sample(at, busy_s, server, build_s):
        build = machine.Process(9, 1, 9, 0, 0.0, "make", build_s)
        return load.CpuSample(at, 4, busy_s, server, {2: at / 2}, {9: build})

    # The server's child, 6, ends in between, and its seconds pass to its parent.
    found = load.cpu_between(sample(0, 100, {5: 10, 6: 20}, 0), sample(10, 135, {5: 40}, 20))
    assert found == {"cores": 4, "others": 2.0, "server": 1.0, "busiest": "make"}


def test_a_real_process_is_counted_to_its_own_family():
    spin = "import sys, time\nwhile time.process_time() < 0.3: pass\nprint(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", spin], start_new_session=True, **pipes) as spinner:
        spinner.stdout.readline()
        assert load.sample_cpu([spinner.pid], [os.getpid()]).server[spinner.pid] >= 0.25
        assert load.sample_cpu([], []).others[spinner.pid].cpu_s >= 0.25


@pytest.fixture
def stuck_and_shared_gpu(tmp_path, monkeypatch):
    """The rows of `pmon` are laid out as driver 580 prints them."""
    (tmp_path / "nvidia-smi").write_text(f"""#!/bin/sh
case "$1" in
  *memory.total*) echo "NVIDIA GB10, 580.95, [N/A]";;
  *temperature*) echo "50, 805, 96, 0x0000000000000000";;
  *compute-apps*) echo "{os.getpid()}, VLLM::EngineCore, 100"; echo "4194000, /usr/bin/comfyui, 100";;
  pmon) echo "# gpu pid type sm mem"; echo "    0   {os.getpid()}   C   ${{SERVERS_SHARE:-50}}   7"
    echo "    0    4194000   C   ${{OTHERS_SHARE:-46}}   7";;
esac
""")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


def test_the_watchdog_tells_another_program_on_the_gpu_from_the_server(stuck_and_shared_gpu):
    dog = watchdog.Watchdog(lambda: [os.getpid()], lambda: None, [])
    clocks, loads = deque([805.0, 2400.0, 805.0]), deque([load.gpu_now([os.getpid()])] * 3)
    dog._note_lasting(clocks, loads, there_before={})
    assert UsualLoad().disturbance(dog.extremes) == (
        "Other programs took 46% of the GPU, chiefly comfyui; the busy GPU ran at only 805 MHz."
    )


@pytest.mark.parametrize(
    ("servers_shares", "sentence"),
    [(("-", "7", "-", "-", "-"), None), (("-",) * 5, "Another program, comfyui, began to use the GPU.")],
)
def test_an_idle_newcomer_disturbs_nothing_where_the_driver_tells(
    stuck_and_shared_gpu, monkeypatch, servers_shares, sentence
):
    dog, loads = watchdog.Watchdog(lambda: [os.getpid()], lambda: None, []), deque(maxlen=3)
    monkeypatch.setenv("OTHERS_SHARE", "-")
    for share in servers_shares:
        monkeypatch.setenv("SERVERS_SHARE", share)
        loads.append(load.gpu_now([os.getpid()]))
        dog._note_lasting(deque(), loads, there_before={})
    assert UsualLoad().disturbance(dog.extremes) == sentence


def test_doctor_sees_a_stuck_clock_and_a_gpu_in_use(stuck_and_shared_gpu):
    checks = {check.name: check for check in doctor(LOCAL)}
    assert checks["gpu"].status == checks["gpu load"].status == "warn"
    assert "805 MHz" in checks["gpu"].detail and "comfyui" in checks["gpu load"].detail


def test_our_own_child_is_still_ours_between_its_end_and_its_reaping():
    with subprocess.Popen([sys.executable, "-c", "import time\nwhile time.process_time() < 0.1: pass"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert load.sample_cpu((), [os.getpid()]).autotune[child.pid] > 0
