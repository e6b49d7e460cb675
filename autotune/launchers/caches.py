"""Which compile cache a boot uses: the owner's own wherever that is safe.

vLLM keys its torch.compile cache by model, dtypes and more, but not by the number of drafted tokens, and a drafter's
graph for another count crashes the boot. So those settings get a cache folder apart. The rest of vLLM's cache is
linked into that folder. FlashInfer's tuning is filed there under the compile key, so it is reused by a trial that
differs only in its token count, and done again by one with another key.
"""

from __future__ import annotations

import hashlib
import re
import secrets as randomness
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from autotune.engines import engine_for
from autotune.launch import Launch

_NO_SPECULATION = "none"
_MOST_COMPILERS = "4"  # each takes 3-8 GiB, and by default there is one for each core
# Runs where the server runs and as its user, since only there are the cache's place and its owner known.
_APART = """\
root=${VLLM_CACHE_ROOT:-${XDG_CACHE_HOME:-$HOME/.cache}/vllm}; own=$root/autotune/%s
mkdir -p "$own" "$root/modelinfos" "$root/flashinfer_autotune_cache" "$root/deep_gemm"
for path in "$root"/*; do name=${path##*/}
case $name in autotune|torch_compile_cache|startup_plan) continue;; esac
[ -e "$own/$name" ] || ln -s "../../$name" "$own/$name"
done
export VLLM_CACHE_ROOT="$own" TORCHINDUCTOR_CACHE_DIR="$own/inductor"
"""


class CompileCaches:
    """Chooses the folder for each boot of one study, and remembers which have gone stale."""

    def __init__(self, state_dir: Path) -> None:
        self._notes = state_dir / "compile-caches"
        self._owners_key = _NO_SPECULATION

    def note_baseline(self, launch: Launch) -> None:
        self._owners_key = _key(launch)

    def folder_for(self, launch: Launch) -> str | None:
        """The name of a folder apart, or None for the owner's own cache."""
        key = _key(launch)
        with suppress(OSError):
            return (self._notes / key).read_text()
        return None if launch.engine != "vllm" or key in (self._owners_key, _NO_SPECULATION) else key

    def fresh_folder(self, launch: Launch) -> str:
        return f"{_key(launch)}-{randomness.token_hex(3)}"

    def keep(self, launch: Launch, folder: str) -> None:
        """Use `folder` from now on. The stale one may be root's or the owner's, so it is passed over, not deleted."""
        with suppress(OSError):
            self._notes.mkdir(parents=True, exist_ok=True)
            (self._notes / _key(launch)).write_text(folder)


def _key(launch: Launch) -> str:
    """One name for the settings whose compiled graphs may share a cache."""
    speculation = engine_for(launch.engine).speculation(launch)
    if not speculation:
        return _NO_SPECULATION
    method = re.sub(r"[^a-z0-9_]", "_", speculation.method)[:32]
    if not speculation.has_draft_model:  # a look-up in the text is not compiled, so its count is in no graph
        return method
    digest = hashlib.sha256(f"{speculation.method} {speculation.drafter}".encode()).hexdigest()[:10]
    return f"{method}-{speculation.tokens or 'default'}-{digest}"


def script_for(folder: str | None) -> str:
    """Shell that moves the compile cache into `folder`, and links the rest of vLLM's cache into it."""
    return _APART % shlex.quote(folder) if folder else ""


def words_for(folder: str | None) -> tuple[str, ...]:
    """The same, as words to put before the server's own."""
    return ("sh", "-c", f'{script_for(folder)}exec "$@"', "server") if folder else ()


def compiler_limit(env: Mapping[str, str]) -> dict[str, str]:
    return {"MAX_JOBS": env.get("MAX_JOBS", _MOST_COMPILERS)}
