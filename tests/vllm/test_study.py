"""A short study on real vLLM, on the CPU and in a container."""

import json
import subprocess
import sys

import yaml

from tests.support.images import need_docker
from tests.support.vllm import MODEL, vllm_image, vllm_prefix

COMMAND = f"vllm serve {MODEL} --max-model-len 1024 --kv-cache-memory-bytes 512M --dtype float32 --enforce-eager"


def test_a_study_measures_real_vllm_and_names_its_real_crash(tmp_path):
    prefix = vllm_prefix()
    docker_run = f"docker run --network host -v {prefix}:{prefix}:ro -e HF_HUB_OFFLINE=1 {vllm_image()} {COMMAND}\n"
    (tmp_path / "smol.sh").write_text(docker_run)
    # The model's context is 8192 tokens. vLLM refuses more before it loads anything, which keeps the test short.
    (tmp_path / "space.yaml").write_text(yaml.safe_dump({"--max-model-len": [1024, 100_000]}))

    def autotune(*words):
        done = subprocess.run([sys.executable, "-m", "autotune", *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    limits = (
        "--trials",
        "2",
        "--sampler",
        "grid",
        "--quick",
        "--workload",
        "code",
        "--concurrency",
        "1",
        "--quality",
        "none",
    )
    autotune("study", "start", "smol.sh", "--space", "space.yaml", "--yes", *limits)

    baseline, too_long = json.loads(autotune("study", "show", "--json"))["trials"]
    assert baseline["outcome"] == "measured" and baseline["speed"] > 0
    assert too_long["outcome"] == "crashed" and "User-specified max_model_len" in too_long["cause"]
    assert not need_docker().containers.list(all=True, filters={"ancestor": vllm_image()})
