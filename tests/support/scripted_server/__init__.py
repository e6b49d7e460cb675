"""A stand-in for vLLM and SGLang whose speed and faults come from a script. Standard library only.

In a test:

    with serve(decode_tps=200, loops=True) as server:
        httpx.get(server.url + "/health")

As an executable, for a launcher:

    env = write_shims(tmp_path / "bin", {"decode_tps": 500, "rules": [
        {"when": {"kv_cache_dtype": "fp8", "--attention-backend": "flash_attn"}, "crash": "ValueError: no backend"},
        {"when": {"speculative_method": "mtp"}, "decode_tps": 800},
    ]})

`script.Behaviour` lists every key, and `script.behaviour_for` says how rules match.
"""

import json
import os
import shlex
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from .script import SCRIPT_VARIABLE, Flags, behaviour_for
from .web import Server

__all__ = ["FOLDER", "SCRIPT_VARIABLE", "Server", "serve", "write_shims"]

FOLDER = Path(__file__).parent


@contextmanager
def serve(argv=("fake/model",), *, engine="vllm", **script):
    """A running server on a free loopback port. `server.behaviour` may be changed while it runs."""
    flags = Flags(engine, list(argv))
    server = Server(("127.0.0.1", 0), flags, behaviour_for(script, flags))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.stop()


def write_shims(folder, script=None, *, python=sys.executable, support=FOLDER.parent):
    """Put `vllm`, `sglang` and a `python`/`python3` that knows `-m sglang.launch_server` into `folder`.

    Returns the PATH to run with. `script` is kept in `folder/script.json`, read at each boot unless
    SCRIPTED_SERVER holds other JSON or another path. `python` and `support` (the folder that holds this
    package) are the paths as the shims will see them, which differ in a container.
    """
    folder = Path(folder)
    module = folder / "lib" / "sglang"
    module.mkdir(parents=True, exist_ok=True)
    (module / "__init__.py").touch()
    (module / "launch_server.py").write_text(
        "import sys\nfrom scripted_server.boot import main\nmain(['sglang', *sys.argv[1:]])\n"
    )
    (folder / "script.json").write_text(json.dumps(script or {}))
    head = (
        '#!/bin/sh\nhere="${0%/*}"\n'
        f'export {SCRIPT_VARIABLE}="${{{SCRIPT_VARIABLE}:-$here/script.json}}"\n'
        f'export PYTHONPATH="$here/lib":{shlex.quote(str(support))}\n'
        f"exec {shlex.quote(str(python))} "
    )
    tails = {
        "vllm": "-S -m scripted_server vllm ",
        "sglang": "-S -m scripted_server sglang ",
        "python": "",
        "python3": "",
    }
    for name, tail in tails.items():
        (folder / name).write_text(f'{head}{tail}"$@"\n')
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
