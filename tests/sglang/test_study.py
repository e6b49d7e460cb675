"""A short study on SGLang, on the CPU and in a container. `make test-sglang` installs it and runs this."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml
from huggingface_hub.constants import HF_HOME

from tests.support.images import need_docker
from tests.support.vllm import MODEL

PREFIX = os.environ.get("AUTOTUNE_TEST_SGLANG")
pytestmark = [pytest.mark.skipif(not PREFIX, reason="`make test-sglang` runs it"), pytest.mark.timeout(3600)]

RECIPE = f"""\
docker run --network host -v /usr:/usr:ro -v {PREFIX}:{PREFIX}:ro -e PATH={PREFIX}/bin:/usr/bin -e HF_HUB_OFFLINE=1 \\
  -e SGLANG_USE_CPU_ENGINE=1 -e GLOO_SOCKET_IFNAME=lo -e OMP_NUM_THREADS=1 -e TORCHDYNAMO_DISABLE=1 \\
  autotune-sglang:bare sglang serve --model-path {MODEL} --device cpu --dtype float32 \\
  --context-length 1024 --max-total-tokens 4096 --sleep-on-idle --cuda-graph-max-bs 4
"""
METHODS = {"ngram": {"num_speculative_tokens": 3}, "draft_model": {"model": MODEL, "num_speculative_tokens": 2}}


def import_bare_image(root):
    """Make an image that holds no program. The recipe mounts SGLang and this machine's /usr into it."""
    for name in ("etc", "root", "tmp"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    with tarfile.open(root.with_suffix(".tar"), "w") as archive:
        archive.add(root, ".")
    need_docker().api.import_image_from_file(archive.name, "autotune-sglang", "bare")


def test_a_study_measures_sglang_with_ngram_and_a_drafter(tmp_path):
    import_bare_image(tmp_path / "image")
    (tmp_path / "smol.sh").write_text(RECIPE)
    (tmp_path / "space.yaml").write_text(yaml.safe_dump({"speculative_method": {**METHODS, "unheard-of": None}}))

    def autotune(words):
        env = {**os.environ, "HOME": str(tmp_path), "HF_HOME": HF_HOME}
        command = [sys.executable, "-m", "autotune", *words.split()]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    autotune(
        "study start smol.sh --space space.yaml --trials 4 --sampler grid "
        "--quick --workload code --concurrency 1 --quality none --yes"
    )

    trials = json.loads(autotune("study show --json"))["trials"]
    by_method = {trial["settings"]["speculative_method"]: trial for trial in trials}
    assert "Unknown speculative algorithm" in by_method.pop("unheard-of")["cause"]
    assert {method: trial["outcome"] for method, trial in by_method.items()} == dict.fromkeys(
        ("none", *METHODS), "measured"
    )
    assert list(Path(tmp_path, ".cache/sglang").rglob("*ngram*.so")), "what it compiled must outlast the container"
    exported = autotune(f"study export --trial {by_method['ngram']['number']}")
    assert "--speculative-algorithm NGRAM" in exported and "--cuda-graph-max-bs-decode 4" in exported
