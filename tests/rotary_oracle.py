"""The norm, RoPE and a step as docs/api.md defines them, in fp64. Shares no code with the package.

The package works in fp32 and rounds once. So each result must lie between the roundings of the exact one less and plus
fp32's error, which in 16 bits nearly always leaves one value.
"""

from typing import NamedTuple

import torch

from tests.oracle import assert_paged_matches, bits, data_and_scale, is_dynamic, row_scales


def rotated(x, weight, positions, norm, rope):
    """The right q or k, and the size of the terms that were summed for each element. `positions` is [B, S] or [T]."""
    x = x.double()
    if norm is not None:
        x = (norm.weight_offset + weight.double()) * x / torch.sqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    if rope is None:
        return x, x.abs()
    # Each dimension has a column of the tables, a partner, and a sign with which it takes that partner.
    half = rope.cos.shape[1]
    dim = torch.arange(2 * half, device=x.device)
    if rope.interleaved:
        column, partner, sign = dim // 2, dim ^ 1, 2 * (dim % 2) - 1
    else:
        column, partner, sign = dim % half, (dim + half) % (2 * half), 2 * (dim // half) - 1
    own = x[..., dim] * rope.cos[positions.long()].double()[..., None, column]
    other = x[..., partner] * rope.sin[positions.long()].double()[..., None, column] * sign
    rest = x[..., 2 * half :]
    return torch.cat([own + other, rest], -1), torch.cat([own.abs() + other.abs(), rest.abs()], -1)


def assert_rotated(result, q, k, positions=None, norm=None, rope=None):
    """`result` is `qk_norm_rope`'s."""
    for name, out, (x, weight) in zip("qk", result, _sides(q, k, norm), strict=True):
        assert out.dtype == x.dtype
        assert out.device == x.device
        with torch.no_grad():
            exact, terms = rotated(x, weight, _positions(q, positions), norm, rope)
        _assert_between(name, out, *_roundings(exact, 8 * _epsilon(x) * terms, x.dtype))


def assert_rotation_gradients(result, douts, q, k, positions=None, norm=None, rope=None):
    """`result` holds the gradients of q and k and, under a norm, of its two weights."""
    assert len(result) == (2 if norm is None else 4)
    for side, (x, weight) in enumerate(_sides(q, k, norm)):
        name, dout = "qk"[side], douts[side].double()
        leaves = [tensor.detach().double().requires_grad_() for tensor in (x, weight) if tensor is not None]
        with torch.enable_grad():
            out, _ = rotated(leaves[0], leaves[-1], _positions(q, positions), norm, rope)
            exact = torch.autograd.grad(out, leaves, dout)

        # The rounding of a head's largest gradient before RoPE, carried through the norm.
        gain = 1 if rope is None else max(1, (rope.cos.abs().max() + rope.sin.abs().max()).item())
        error = 4 * _epsilon(x) * gain * dout.abs().amax(-1, keepdim=True)
        if norm is not None:
            root = torch.sqrt(x.detach().double().square().mean(-1, keepdim=True) + norm.eps)
            normal = x.detach().double().abs() / root
            assert result[2 + side].dtype == weight.dtype
            summed = (error * normal).flatten(0, -2).sum(0)
            _assert_between(f"d{name}_weight", result[2 + side], *_roundings(exact[1], summed, weight.dtype))
            error = error * (weight.detach().double() + norm.weight_offset).abs().max() * (1 + normal) / root
        assert result[side].dtype == x.dtype
        _assert_between(f"d{name}", result[side], *_roundings(exact[0], error, x.dtype))


class Tokens(NamedTuple):
    """The new tokens that have a place."""

    row: torch.Tensor  # counts through the batch
    sequence: torch.Tensor
    place: torch.Tensor
    page: torch.Tensor
    offset: torch.Tensor


def placed_tokens(q, k_cache, seq_lens, block_table=None, cu_seqlens_q=None, **others):
    lengths, page_size = seq_lens.tolist(), max(data_and_scale(k_cache)[0].shape[1], 1)
    offsets = [b * q.shape[1] for b in range(len(lengths) + 1)] if cu_seqlens_q is None else cu_seqlens_q.tolist()
    found = [
        (row, b, place)
        for b, length in enumerate(lengths)
        for row, place in zip(range(offsets[b + 1] - 1, offsets[b] - 1, -1), range(length - 1, -1, -1), strict=False)
    ]
    row, sequence, place = torch.tensor(found, dtype=torch.int64, device=q.device).view(-1, 3).unbind(1)
    page = sequence if block_table is None else block_table[sequence, place // page_size].long()
    return Tokens(row, sequence, place, page, place % page_size)


@torch.no_grad()
def assert_step_matches(result, q, k, v, k_cache, v_cache, norm=None, rope=None, positions=None, **options):
    """The new tokens' slots hold what they should, and `result` is attention over the cache as it now is."""
    tokens = placed_tokens(q, k_cache, **options)
    if positions is None:
        positions = _default_positions(q, tokens, **options)
    else:
        positions = positions.expand(q.shape[:-2]).flatten()[tokens.row]
    (rows, q_weight), (keys, k_weight) = _sides(q.flatten(0, -3), k.flatten(0, -3)[tokens.row], norm)
    epsilon = 0 if norm is None and rope is None else _epsilon(q)

    exact, terms = rotated(keys, k_weight, positions, norm, rope)
    _assert_stored("k_cache", k_cache, tokens, *_roundings(exact, 8 * epsilon * terms, q.dtype))
    _assert_stored("v_cache", v_cache, tokens, *[v.flatten(0, -3)[tokens.row]] * 2)

    exact, terms = (tensor.clone() for tensor in rotated(rows, q_weight, None, norm, None))
    exact[tokens.row], terms[tokens.row] = rotated(rows[tokens.row], q_weight, positions, norm, rope)
    # Where q may round either way, a score may move by that step times a key's element. Wider queries move in every
    # element, by errors that mostly cancel.
    low, high = _roundings(exact, 8 * epsilon * terms, q.dtype)
    steps = (high.double() - low.double()).sum(-1) if q.dtype.itemsize == 2 else epsilon * terms.norm(dim=-1)
    data, scale = data_and_scale(k_cache)
    if is_dynamic(k_cache):  # the scales of unused slots hold anything
        data, scale = data.float() * scale, torch.ones(())
    largest_key = (
        data.float().nan_to_num(0, 0, 0).abs().max() * scale.abs().max() if data.numel() and scale.numel() else 0
    )
    factor = q.shape[-1] ** -0.5 if options.get("scale") is None else abs(options["scale"])
    score_error = (factor * largest_key * steps).nan_to_num(0).view(q.shape[:-1]).mT + options.pop("score_error", 0)
    assert_paged_matches(result, exact.to(q.dtype).view(q.shape), k_cache, v_cache, **options, score_error=score_error)


def _default_positions(q, tokens, cu_seqlens_q=None, draft_mask=None, **others):
    """A token's place, less the earlier new tokens that are not its ancestors."""
    if draft_mask is None:
        return tokens.place
    query = tokens.row - (tokens.sequence * q.shape[1] if cu_seqlens_q is None else cu_seqlens_q[tokens.sequence])
    rows = draft_mask.flatten(0, -2)[tokens.row].tolist()
    others = [row[:index].count(False) for row, index in zip(rows, query.tolist(), strict=True)]
    return tokens.place - torch.tensor(others, dtype=torch.int64, device=q.device)


def _assert_stored(name, cache, tokens, *ends):
    data, scale = data_and_scale(cache)
    if is_dynamic(cache):
        scale, (one, other) = scale[tokens.page, tokens.offset], (end.abs() for end in ends)
        bounds = (row_scales(sizes, data.dtype) for sizes in (one.minimum(other), one.maximum(other)))
        _assert_between(f"the new scales of {name}", scale, *bounds)
    elif data.dtype.itemsize == 1:
        scale = scale[tokens.sequence, 0] if scale.dim() == 4 and scale.numel() > 1 else scale.reshape(-1, 1)
    if data.dtype.itemsize == 1:
        largest = torch.finfo(data.dtype).max
        ends = [(end.float() / scale.float()).clamp(-largest, largest) for end in ends]
    one, other = (end.to(data.dtype).double() for end in ends)
    held = bits(data)[tokens.page, tokens.offset].view(data.dtype)
    _assert_between(f"the new tokens of {name}", held, one.minimum(other), one.maximum(other))


def _sides(q, k, norm):
    return (q, norm and norm.q_weight), (k, norm and norm.k_weight)


def _positions(q, positions):
    return (torch.arange(q.shape[-3], device=q.device) if positions is None else positions).expand(q.shape[:-2])


def _epsilon(x):
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps


def _roundings(exact, error, dtype):
    return (exact - error).to(dtype), (exact + error).to(dtype)


def _assert_between(name, actual, low, high):
    """NaN is right where the bounds are NaN."""
    assert actual.shape == low.shape
    actual, low, high = (tensor.detach().double() for tensor in (actual, low, high))
    wrong = ~(((low <= actual) & (actual <= high)) | (actual.isnan() & low.isnan()))
    if wrong.any():
        places = wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{name} of shape {list(low.shape)}: {len(places)} wrong, within the box from {places.amin(0).tolist()} to "
            f"{places.amax(0).tolist()}. At {list(first)} is {actual[first].item()}, and not a value from "
            f"{low[first].item()} to {high[first].item()}"
        )
