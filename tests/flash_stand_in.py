"""`varlen_attn` runs only on CUDA. These follow its documented contract in plain torch, for the CPU."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False
):
    """Flash attention aligns a sequence's last query with its last key."""
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32 and query.dtype == key.dtype == value.dtype
    assert (cu_seq_q[-1], cu_seq_k[-1]) == (len(query), len(key)) and all(
        x.stride(-1) == 1 for x in (query, key, value)
    )
    assert cu_seq_q.diff().max() <= max_q and cu_seq_k.diff().max() <= max_k
    assert enable_gqa or query.shape[1] == key.shape[1]
    (left, right), outputs = window_size, []
    for (a, b), (c, d) in zip(*(itertools.pairwise(bounds.tolist()) for bounds in (cu_seq_q, cu_seq_k)), strict=True):
        ahead = torch.arange(d - c) - torch.arange(d - c - (b - a), d - c)[:, None]
        seen = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
        states = (x.transpose(0, 1) for x in (query[a:b], key[c:d], value[c:d]))
        outputs.append(scaled_dot_product_attention(*states, seen, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def varlen_attn_of_torch_2_11(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1)):
    return varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale=scale, window_size=window_size)
