"""The watchdog's floor, for servers that size themselves and for those that do not."""

from types import SimpleNamespace

import pytest

from autotune.hosts.agent import machine, watchdog
from autotune.launchers.backend import Deployment
from autotune.records import LaunchOptions
from tests.support.commands import LLAMA, VLLM, launch


def killed_at(monkeypatch, command, booting, serving, **options):
    """Return the available GiB at which the watchdog kills, as memory goes through those values."""
    trial = SimpleNamespace(
        attempt=SimpleNamespace(launch=launch(command)), context=SimpleNamespace(options=LaunchOptions(**options))
    )
    left = [100, *booting, *serving]
    monkeypatch.setattr(machine, "memory", lambda: {"total_gib": 119, "available_gib": left.pop(0)} if left else None)
    monkeypatch.setattr(watchdog, "_MEMORY_EVERY_S", 0)
    dog = watchdog.Watchdog(list, lambda: None, [])
    dog._watch_memory(Deployment.memory_floor(trial), lambda: len(left) < len(serving))
    return dog.extremes.get("starved_at_gib")


@pytest.mark.parametrize(
    ("command", "booting", "serving", "expected"),
    [
        (LLAMA, [50, 1.0], [1.0, 0.8], None),
        (LLAMA, [50, 1.0], [1.0, 0.4], 0.4),
        (LLAMA, [50, 0.4], [], 0.4),
        (LLAMA, [50], [50, 1.9], 1.9),
        (f"{LLAMA} -fitt 256", [0.25], [0.2], None),
        (f"{LLAMA} --fit-target 8192", [1.9], [], 1.9),
        (f"{LLAMA} --fit off", [1.9], [], 1.9),
        (f"{LLAMA} -c 8192", [1.9], [], 1.9),
        (VLLM, [1.9], [], 1.9),
    ],
)
def test_only_a_server_that_fit_has_sized_may_go_under_the_floor(monkeypatch, command, booting, serving, expected):
    assert killed_at(monkeypatch, command, booting, serving) == expected


def test_a_floor_that_the_user_chose_holds_for_every_server(monkeypatch):
    assert killed_at(monkeypatch, LLAMA, [2.5], [], memory_floor_gib=3) == 2.5
