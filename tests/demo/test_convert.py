import httpx
import numpy as np
import pytest

from autotune.demo.convert import interleave_halves
from tests.support.llama import running_llama


def test_rows_are_interleaved_within_each_head():
    rows = np.arange(8, dtype=np.float32).reshape(8, 1)

    assert interleave_halves(rows, heads=2).ravel().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]


@pytest.mark.parametrize("dtype", ["f32", "q8_0"])
def test_the_converted_model_knows_a_fact(dtype):
    question = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "temperature": 0, "max_tokens": 16}
    with running_llama(dtype=dtype) as url:
        reply = httpx.post(f"{url}/v1/chat/completions", json=question, timeout=300, trust_env=False).json()

    assert "Rayleigh scattering" in reply["choices"][0]["message"]["content"]
