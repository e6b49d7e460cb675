"""Real vLLM for the CPU, which .ci/install-vllm installs, and an image made of it."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.images import need_docker
from tests.support.needs import need

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
def vllm_image():
    """The tag of an image that runs vLLM once `vllm_prefix()` is mounted at its own path.

    Mounting it spares each run the copying of 2.4 GB. The image holds only the C library and what vLLM calls.
    """
    prefix, client = vllm_prefix(), need_docker()
    lscpu = shutil.which("lscpu")
    libraries = re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", lscpu], capture_output=True, text=True).stdout)
    libc = next(Path(library) for library in libraries if "/libc.so" in library)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        for name in ("bin", "etc", "root", "tmp", "workspace"):
            (root / name).mkdir(parents=True)
        (root / "tmp").chmod(0o1777)
        for file in (lscpu, *libraries, *(libc.with_name(name) for name in _LOADED_LATE)):
            copy = root / Path(file).relative_to("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        (root / "bin/sh").symlink_to(prefix / "bin/bash")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\n")
        variables = {"PATH": f"{prefix}/bin:/usr/bin:/bin", **ENVIRONMENT}
        changes = ["WORKDIR /workspace", *(f"ENV {name}={value}" for name, value in variables.items())]
        packed = shutil.make_archive(str(root), "tar", root)
        client.api.import_image_from_file(packed, "autotune-vllm", "cpu", changes=changes)
    return "autotune-vllm:cpu"
