"""Real vLLM for the CPU, which .ci/install-vllm installs, and an image made of it."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support.images import need_docker
from tests.support.needs import need

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPLIT_MODEL = "tests/SmolLM2-135M-even-heads"  # the same model, in a shape that tensor parallel 2 can split
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # two processes in place of three
    "TORCHDYNAMO_DISABLE": "1",  # a request for logprobs would compile C++, and the image has no compiler
    "TORCH_COMPILE_DISABLE": "1",  # for the same reason, in a trial without --enforce-eager
}
_LOADED_LATE = (
    "libm.so.6",
    "libdl.so.2",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
    "libresolv.so.2",
    "libmvec.so.1",
)


def vllm_prefix():
    """The environment's folder."""
    prefix = Path(os.environ.get("AUTOTUNE_TEST_VLLM") or Path(__file__).parents[2] / ".venv-vllm")
    need((prefix / "bin/vllm").exists(), "vLLM (run `.ci/install-vllm .venv-vllm`)")
    return prefix.resolve()


@functools.cache
def vllm_image(*, for_a_cluster=False):
    """The tag of an image that runs vLLM once `vllm_prefix()` is mounted at its own path.

    Mounting it spares each run the copying of 2.4 GB. The image holds the C library and what vLLM and sparkrun call.
    """
    prefix, client, tag = vllm_prefix(), need_docker(), "cluster" if for_a_cluster else "cpu"
    tools = [shutil.which(name) for name in ("lscpu", "kill", "env")]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", *tools], capture_output=True, text=True).stdout)
    libc = next(Path(library) for library in libraries if "/libc.so" in library)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        for name in ("bin", "etc", "root", "tmp", "workspace"):
            (root / name).mkdir(parents=True)
        (root / "tmp").chmod(0o1777)
        for file in (*tools, *libraries, *(libc.with_name(name) for name in _LOADED_LATE)):
            copy = root / Path(file).relative_to("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        for shell in ("sh", "bash"):
            (root / "bin" / shell).symlink_to(prefix / "bin/bash")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\n")
        variables = {"PATH": f"{prefix}/bin:/usr/bin:/bin", **ENVIRONMENT}
        if for_a_cluster:
            del variables["VLLM_HOST_IP"], variables["GLOO_SOCKET_IFNAME"]
        changes = ["WORKDIR /workspace", *(f"ENV {name}={value}" for name, value in variables.items())]
        packed = shutil.make_archive(str(root), "tar", root)
        client.api.import_image_from_file(packed, "autotune-vllm", tag, changes=changes)
    return f"autotune-vllm:{tag}"


def cache_split_model(homes):
    """Put SPLIT_MODEL into the hub cache of each of these home folders."""
    source = snapshot_download(MODEL, local_files_only=True, allow_patterns="*.safetensors")
    first, *others = (home / ".cache/huggingface/hub" / f"models--{SPLIT_MODEL.replace('/', '--')}" for home in homes)
    script, commit = Path(__file__).with_name("even_heads.py"), "e" * 40
    subprocess.run([vllm_prefix() / "bin/python", "-P", script, source, first / "snapshots" / commit], check=True)
    (first / "refs").mkdir()
    (first / "refs/main").write_text(commit)
    for other in others:
        shutil.copytree(first, other)
