"""The demo's model, as sibling GGUF files that differ in weight type."""

from __future__ import annotations

import subprocess
from pathlib import Path

from autotune.demo.cache import Say, cached
from autotune.demo.extra import require_extra
from autotune.errors import AutotuneError

NAME = "SmolLM2-135M-Instruct"
REPOSITORY = f"HuggingFaceTB/{NAME}"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
CHECKPOINT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
CONVERTED = "f32"
QUANTISED = ("f16", "q8_0", "q4_0")


def model_files(llama_prefix: Path, say: Say) -> dict[str, Path]:
    """The GGUF file of each weight type."""
    folder = cached(f"{NAME}-{REVISION[:8]}", lambda draft: _build(draft, llama_prefix, say), say)
    return {dtype: _file(folder, dtype) for dtype in (CONVERTED, *QUANTISED)}


def _file(folder: Path, dtype: str) -> Path:
    return folder / f"{NAME}-{dtype.upper()}.gguf"


def _build(folder: Path, llama_prefix: Path, say: Say) -> None:
    require_extra()
    from autotune.demo.convert import convert

    say(f"Getting {REPOSITORY} from Hugging Face (270 MB, first run only).")
    checkpoint = download_checkpoint()
    say(f"Converting it to GGUF: {', '.join((CONVERTED, *QUANTISED))}.")
    convert(checkpoint, _file(folder, CONVERTED), NAME)
    for dtype in QUANTISED:
        _quantise(llama_prefix / "bin" / "llama-quantize", _file(folder, CONVERTED), _file(folder, dtype), dtype)


def download_checkpoint() -> Path:
    """The checkpoint's folder in the user's Hugging Face cache."""
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(REPOSITORY, name, revision=REVISION) for name in CHECKPOINT_FILES]
    except Exception as error:  # the hub lets through the errors of whichever HTTP and transfer clients it uses
        raise AutotuneError(
            f"The demo could not get {REPOSITORY} from Hugging Face ({type(error).__name__}). Check the network, any "
            "proxy (HTTPS_PROXY) and the free disk space, unset HF_HUB_OFFLINE, then run it again. Only the first run "
            "needs the network."
        ) from error
    return Path(paths[0]).parent


def _quantise(program: Path, source: Path, out: Path, dtype: str) -> None:
    done = subprocess.run([program, source, out, dtype], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise AutotuneError(
            f"llama-quantize could not make the demo's {dtype} weights (exit {done.returncode}: {last_line}). "
            f"Check that {out.parent.parent} has 3 GB free. If it has, delete that folder and run the demo again."
        )
