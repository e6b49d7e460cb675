import json

import httpx
import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

from autotune.demo.convert import interleave_halves, read_tensors
from autotune.demo.model import download_checkpoint
from tests.support.llama import model_file, running_llama

TEXT = "The sky is blue because the air spreads short waves of light more than it does the long ones"


def test_rows_are_interleaved_within_each_head():
    rows = np.arange(8, dtype=np.float32).reshape(8, 1)

    assert interleave_halves(rows, heads=2).ravel().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]


def original_logprobs(tokens):
    """Of the next token at each position, by the Llama architecture as the checkpoint's own library defines it."""
    checkpoint = download_checkpoint()
    config = json.loads((checkpoint / "config.json").read_text())
    weights = dict(read_tensors(checkpoint / "model.safetensors"))
    count, heads = len(tokens), config["num_attention_heads"]
    size = config["hidden_size"] // heads
    angles = np.outer(np.arange(count), config["rope_theta"] ** (-np.arange(0, size, 2) / size))
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    future = np.triu(np.full((count, count), -np.inf, dtype=np.float32), 1)

    def normed(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def through(x, name):
        return x @ weights[f"{name}.weight"].T

    def by_head(x):
        split = x.reshape(count, -1, size).swapaxes(0, 1)
        return np.repeat(split, heads // len(split), axis=0)

    def rotated(x):
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    state = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        x = normed(state, f"{layer}.input_layernorm")
        query, key, value = (by_head(through(x, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        attention = softmax(rotated(query) @ rotated(key).swapaxes(1, 2) / size**0.5 + future, axis=-1)
        state = state + through((attention @ value).swapaxes(0, 1).reshape(count, -1), f"{layer}.self_attn.o_proj")
        x = normed(state, f"{layer}.post_attention_layernorm")
        gate = through(x, f"{layer}.mlp.gate_proj")
        state = state + through(gate * expit(gate) * through(x, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    return log_softmax(through(normed(state, "model.norm"), "model.embed_tokens"), axis=-1)


@pytest.fixture(scope="module")
def original():
    model_file()
    vocabulary = json.loads((download_checkpoint() / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = [vocabulary[word] for word in TEXT.replace(" ", " \u0120").split()]
    return tokens, original_logprobs(tokens)


# The share of probability that moves. Measured: 0.0004 for f32, 0.04 for q8_0, and 0.29 with rows in the wrong order.
@pytest.mark.parametrize(("dtype", "limit"), [("f32", 0.01), ("q8_0", 0.12)])
def test_the_converted_models_token_probabilities_follow_the_originals(original, dtype, limit):
    tokens, logprobs = original
    distances = []
    with running_llama(dtype=dtype) as url, httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
        assert client.post("/tokenize", json={"content": TEXT}).json()["tokens"] == tokens
        for length in range(4, len(tokens), 3):
            reply = client.post("/completion", json={"prompt": tokens[:length], "n_predict": 1, "n_probs": 20}).json()
            likeliest = reply["completion_probabilities"][0]["top_logprobs"]
            gaps = [np.exp(token["logprob"]) - np.exp(logprobs[length - 1, token["id"]]) for token in likeliest]
            distances.append(np.abs(gaps).sum() / 2)

    assert np.mean(distances) < limit
