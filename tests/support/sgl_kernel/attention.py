"""The two operators of SGLang's CPU attention backend, for full causal attention."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def _attend(queries, caches, scales, slots, scaling, mask=None):
    """Attend to the cache's `slots`. Queries, caches and the result are by token, head and channel."""
    keys, values = (
        cache.index_select(0, slots).to(queries.dtype).mul_(scale).transpose(0, 1)[None]
        for cache, scale in zip(caches, scales, strict=True)
    )
    heads = queries.transpose(0, 1)[None]
    return scaled_dot_product_attention(heads, keys, values, mask, scale=scaling, enable_gqa=True)[0].transpose(0, 1)


def decode(queries, keys, values, key_scale, value_scale, output, new_keys, new_values, new_slots, _, *batch):
    table, rows, lengths, scaling, *_ = batch
    if new_keys is not None:
        keys[new_slots], values[new_slots] = new_keys.to(keys.dtype), new_values.to(values.dtype)
    for i, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        output[i] = _attend(queries[i : i + 1], (keys, values), (key_scale, value_scale), table[row, :length], scaling)


def extend(queries, _new_keys, _new_values, output, keys, values, key_scale, value_scale, table, *batch):
    rows, lengths, counts, starts, _, scaling, *_, trees, _ = batch
    requests = zip(rows.tolist(), lengths.tolist(), counts.tolist(), starts.tolist(), strict=True)
    for i, (row, length, count, start) in enumerate(requests):
        mask = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        if trees is not None:
            mask[:, -count:] = trees[i * count * count : (i + 1) * count * count].view(count, count)
        new = slice(start, start + count)
        output[new] = _attend(
            queries[new], (keys, values), (key_scale, value_scale), table[row, :length], scaling, mask
        )


torch.ops.sgl_kernel.decode_attention_cpu = decode
torch.ops.sgl_kernel.extend_attention_cpu = extend
