"""The definition of CUDA's fused attention ops, which have no CPU kernels. It shares no code with pymask."""

import itertools

import torch

# Where each forward op returns its dropout seed, and the argument that brings it to the backward op.
_SEEDS = {
    "_scaled_dot_product_flash_attention": 6,
    "_scaled_dot_product_efficient_attention": 2,
    "_scaled_dot_product_cudnn_attention": 6,
    "_flash_attention_forward": 2,
    "_cudnn_attention_forward": 6,
}
OPS = {*_SEEDS, *(name.removesuffix("_forward") + "_backward" for name in _SEEDS)}
_SCORES_AT_ONCE = 2**22


def _cudnn_forward_sizes(args, _):
    query, _, value, _, *sequences = args[:8]
    tokens, heads, _ = query.shape
    output, lse = query.new_empty(tokens, heads, value.shape[2]), torch.empty(heads, tokens, device="meta")
    seed, offset = torch.empty(2, dtype=torch.int64, device="meta")
    return output, lse, *sequences, seed, offset, query.new_empty(0)


# Tensors with the sizes of each result, for the varlen ops of cuDNN, which have no meta kernels.
SIZES = {
    "_cudnn_attention_forward": _cudnn_forward_sizes,
    "_cudnn_attention_backward": lambda args, _: tuple(args[1:4]),
}


def run(name, given, result):
    """The output, or the gradients of the query, key and value. All tensors are on the CPU."""
    is_forward, seed = name in _SEEDS, None
    if given.get("dropout_p"):
        holder = result[_SEEDS[name]] if is_forward else given.get("philox_seed", given.get("rng_state"))
        holder = holder.view(torch.int64)
        seed = int((holder.random_() if is_forward else holder).flatten()[0])
    if not is_forward and "efficient" in name and given["grad_input_mask"][3]:
        raise NotImplementedError("the mock GPU gives no gradient for SDPA's mask")
    upstream = [] if is_forward else [given.get("grad_out", given.get("grad_out_"))]
    tensors = [given["query"], given["key"], given["value"], *upstream]
    if tensors[0].dim() == 4:
        return _attend(given, seed, *tensors)
    parts = []
    for rows, keys in zip(*(_slices(given[side]) for side in ("cum_seq_q", "cum_seq_k")), strict=True):
        assert rows.stop - rows.start <= given["max_q"] and keys.stop - keys.start <= given["max_k"]
        own = (
            each[part].transpose(0, 1)[None]
            for each, part in zip(tensors, (rows, keys, keys, rows), strict=False)
        )
        parts.append(
            [each[0].transpose(0, 1) for each in _attend(given, seed, *own, aligns_ends="flash" in name)]
        )
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def _slices(boundaries):
    return list(itertools.starmap(slice, itertools.pairwise(boundaries.tolist())))


def _attend(given, seed, query, key, value, grad_output=None, aligns_ends=False):
    (batch, heads, q_len, size), (key_heads, kv_len) = query.shape, key.shape[1:3]
    query = query.float()
    key, value = (each.float().repeat_interleave(heads // key_heads, 1) for each in (key, value))
    scale = size**-0.5 if given.get("scale") is None else given["scale"]
    left, right = (given.get(f"window_size_{side}") for side in ("left", "right"))
    right = 0 if given.get("is_causal") else right
    bias, dropout_p = given.get("attn_bias"), given.get("dropout_p", 0)
    generator = torch.Generator().manual_seed(seed or 0)
    output, grad_query = query.new_zeros(batch, heads, q_len, value.shape[3]), torch.zeros_like(query)
    grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)

    height = max(1, _SCORES_AT_ONCE // max(1, batch * heads * kv_len))
    for first in range(0, q_len, height):
        rows = slice(first, first + height)
        scores = query[:, :, rows] @ key.mT * scale
        if bias is not None:
            scores += bias.expand(-1, -1, q_len, -1)[:, :, rows]
        # Flash's varlen aligns a sequence's last query with its last key, and the others the first ones.
        ahead = torch.arange(kv_len) - torch.arange(q_len)[rows, None] - (kv_len - q_len) * aligns_ends
        for bound, distance in ((left, -ahead), (right, ahead)):
            if bound is not None and bound >= 0:
                scores.masked_fill_(distance > bound, -torch.inf)
        weights = kept = torch._safe_softmax(scores, 3)
        factors = 1
        if dropout_p:
            factors = torch.rand(weights.shape, generator=generator).ge_(dropout_p) / (1 - dropout_p)
            kept = weights * factors
        output[:, :, rows] = kept @ value
        if grad_output is not None:
            upstream = grad_output[:, :, rows].float()
            shift = (upstream * output[:, :, rows]).sum(3, keepdim=True)
            grad_scores = weights * (upstream @ value.mT * factors - shift) * scale
            grad_query[:, :, rows] = grad_scores @ key
            grad_key += grad_scores.mT @ query[:, :, rows]
            grad_value += kept.mT @ upstream
    if grad_output is None:
        return [output]
    return [grad_query, *(each.unflatten(1, (key_heads, -1)).sum(2) for each in (grad_key, grad_value))]
