"""How long real vLLM takes to boot a study's first trials, after its owner has run the recipe once.

    python benchmarks/boot.py [FOLDER]

It needs a GPU, and `vllm` on the PATH. Every cache lies in FOLDER, a new temporary one by default.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from autotune.hosts.host import open_host
from autotune.launch import Launch
from autotune.launchers import open_launcher
from autotune.records import LOCAL, LaunchOptions
from autotune.secrets import Secrets

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = "--max-model-len 8192 --max-num-seqs 16 --gpu-memory-utilization 0.1 --kv-cache-memory-bytes 1G"
TRIALS = {
    "the baseline, ngram 3": {"method": "ngram", "num_speculative_tokens": 3},
    "ngram 6": {"method": "ngram", "num_speculative_tokens": 6},
}


def launch_with(speculation):
    argv = ("vllm", "serve", MODEL, *FLAGS.split(), "--speculative-config", json.dumps(speculation))
    return Launch("vllm", "eugr", None, argv, model=MODEL)


def owners_boot_s(launch, folder):
    """The recipe's command as its owner runs it, with none of a trial's edits."""
    began, port = time.monotonic(), 10000 + os.getpid() % 1000
    command = [*launch.argv, "--host", "127.0.0.1", "--port", str(port)]
    with (folder / "owner.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        while server.poll() is None:
            try:
                httpx.get(f"http://127.0.0.1:{port}/health")
            except httpx.HTTPError:
                time.sleep(0.5)
            else:
                server.terminate()
                return time.monotonic() - began
    sys.exit(f"vLLM did not start; see {folder / 'owner.log'}")


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "AUTOTUNE_LOCK_DIR"):
        os.environ[name] = str(folder / name.lower())
    launches = {name: launch_with(speculation) for name, speculation in TRIALS.items()}
    print(f"the owner's own first boot: {owners_boot_s(next(iter(launches.values())), folder):.0f} s")
    study = {"study_uid": f"boot-benchmark-{os.getpid()}", "state_dir": folder, "secrets": Secrets(), "say": print}
    with open_host(LOCAL) as host, open_launcher(host, LaunchOptions("process"), **study) as launcher:
        launcher.prepare(launches.values(), None)
        for number, (name, launch) in enumerate(launches.items()):
            with launcher.serve(launch, trial=number, log=folder / f"{number}.log") as served:
                boot = served.boot()
                print(f"{name}: {boot.seconds:.0f} s, of which {dict(boot.phases_s)}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp()))
