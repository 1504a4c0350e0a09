"""Does what `varlen_attn` documents, for the CPU and the simulated GPU, which have no kernel for it."""

import torch


def masked_varlen_attention(query, key, value, ends, _, __, ___, *, scale, window_size, **options):
    places = torch.arange(len(query), device=query.device)
    owners = (places[:, None] >= ends).sum(1)
    distance = places[:, None] - places
    mask = (owners[:, None] == owners) & (distance >= -window_size[1])
    if window_size[0] >= 0:
        mask &= distance <= window_size[0]
    heads = query.shape[1]
    q, k, v = (each.repeat_interleave(heads // each.shape[1], 1).transpose(0, 1) for each in (query, key, value))
    scores = (scale * q @ k.mT).masked_fill(~mask, -torch.inf)
    return (scores.softmax(2).to(v.dtype) @ v).transpose(0, 1)
