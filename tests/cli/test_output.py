"""Whatever becomes of a command's output, the command neither hangs nor ends in a traceback."""

import io
import subprocess
import sys
import threading
from contextlib import redirect_stdout
from pathlib import Path

from autotune.cli.unattended import unattended

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1.db"


class FrozenTerminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.thawed = threading.Event()

    def write(self, text):
        assert self.thawed.wait(60)
        return super().write(text)


def test_a_terminal_that_nobody_reads_holds_nothing_up_and_gets_the_latest_lines_once_it_thaws():
    terminal = FrozenTerminal()
    with redirect_stdout(terminal), unattended():
        for number in range(10_000):
            sys.stdout.write(f"{number}\n")
            sys.stdout.flush()
        assert terminal.getvalue() == ""
        terminal.thawed.set()

    numbers = [int(line) for line in terminal.getvalue().split()]
    assert numbers[-1000:] == list(range(9000, 10_000))
    assert len(numbers) < 10_000


def listed(tmp_path, redirection):
    (tmp_path / "stored.db").write_bytes(FIXTURE.read_bytes())
    command = f'"$0" -P -m autotune study list --json --storage stored.db {redirection}'
    return subprocess.run(["bash", "-c", command, sys.executable], cwd=tmp_path, capture_output=True, text=True)


def test_output_to_a_full_disk_is_one_sentence(tmp_path):
    done = listed(tmp_path, ">/dev/full")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "No space left on device. Free some space" in done.stderr


def test_a_command_runs_with_no_output_at_all(tmp_path):
    assert listed(tmp_path, ">&- 2>&-").returncode == 0
