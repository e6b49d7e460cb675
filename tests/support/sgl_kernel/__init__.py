"""What SGLang calls in its compiled kernel library when it serves a small dense model on a CPU, in plain PyTorch.

SGLang publishes that library for GPUs only. .ci/install-sglang puts this package in its place, and the rest of SGLang
runs unchanged. Names and arguments are SGLang's. A function writes its result into the tensors that it is given.
"""

from . import attention  # noqa: F401 - it registers its operators
from .slots import *  # noqa: F403
from .speculative import *  # noqa: F403
