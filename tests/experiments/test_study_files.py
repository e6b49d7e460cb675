import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "experiments"
# What each plan must offer to try.
EXPECTED = {
    "fp8-tool-calling.yaml": ["float16", "fp8", "prefix_caching", "mtp"],
    "dflash-draft-length.yaml": ["z-lab/Qwen3.6-35B-A3B-DFlash", "num_speculative_tokens", "arena"],
    "dflash-against-mtp.yaml": ["dflash", "mtp", "65536", "throughput"],
    "llama-cpp-drafter.yaml": ["--spec-draft-n-max", "--spec-draft-p-min", "code", "chat"],
}


def test_every_study_file_is_planned_here_and_explained():
    readme = (FOLDER / "README.md").read_text()

    assert {path.name for path in FOLDER.glob("*.yaml")} == set(EXPECTED)
    assert all(name in readme for name in EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_study_file_passes_plan_with_no_docker_and_no_network(name, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    command = [Path(sys.executable).with_name("autotune"), "study", "plan", FOLDER / name]

    done = subprocess.run(command, env=os.environ | offline, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert [word for word in EXPECTED[name] if word not in done.stdout] == []
