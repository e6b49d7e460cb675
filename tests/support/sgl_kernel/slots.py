"""The table that gives each token of each request its slot in the KV cache."""

import ctypes

import torch


def _spans(rows, starts, ends):
    """Yield each request's part of the table, and where that lies in a flat list of the whole batch."""
    at = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=False):
        yield (row, slice(start, end)), slice(at, at + end - start)
        at += end - start


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _width):
    for in_table, in_list in _spans(rows, starts, ends):
        table[in_table] = slots[in_list]


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, _width):
    for in_table, in_list in _spans(rows, starts, ends):
        slots[in_list] = table[in_table]


def assign_draft_cache_locs_contiguous_cpu(rows, table, lengths, slots, width, branches, steps):
    assign_extend_cache_locs_cpu(rows, table, lengths, lengths + branches * steps, slots, width)


def build_draft_decode_metadata_cpu(table, rows, lengths, branches, steps, _width):
    """Return a table with a row for each branch of each request: the request's tokens, then the branch's own."""
    branched = table[rows].repeat_interleave(branches, dim=0)
    for i, length in enumerate(lengths.tolist()):
        drafted = table[rows[i], length : length + branches * steps].view(branches, steps)
        branched[i * branches : (i + 1) * branches, length : length + steps] = drafted
    return branched


def copy_all_layer_kv_cache_cpu(addresses, slot_sizes, targets, sources):
    end = int(max(targets.max(), sources.max())) + 1
    for address, size in zip(addresses.tolist(), slot_sizes.tolist(), strict=True):
        cache = torch.frombuffer((ctypes.c_uint8 * (end * size)).from_address(address), dtype=torch.uint8)
        cache.view(end, size)[targets] = cache.view(end, size)[sources]
