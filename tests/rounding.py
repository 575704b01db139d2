"""How far rounding alone can move each row of attention and of its gradients, in the L2 norm: the row's floor.

The terms of a sum are rounded independently, so their errors add in squares. For the output, the rounding of P is a few
unit roundoffs of `sqrt(Σ ‖p v‖²)`, which shrinks with the length as the row does, where `Σ ‖p v‖` does not. Errors that
a row's terms can share count against the row's own norm. Everything here is in fp64, laid out as [B, H, rows, ...].
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

# A rounding error's standard deviation is about 0.43 unit roundoffs, so this is seven of them.
TAIL = 3
FP8_TILE = 128  # the most keys whose P shares a scale in the FP8 kernel


class Arithmetic(NamedTuple):
    """What a kernel may lose."""

    unit: float  # the unit roundoff of P and dS
    underflow: float  # their absolute error where they are too small for their format
    eps: float  # of the scores and sums
    tanh: float = 0  # its relative error
    truncation: float = 0  # the share of a long sum that the tensor cores lose, as they round toward zero
    fp8: bool = False  # both GEMMs run on FP8 tensor cores

    @classmethod
    def of(cls, dtype):
        eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        return cls(torch.finfo(dtype).eps / 2, underflow(dtype), eps, *((2**-11, 2**-10) * (dtype.itemsize == 2)))

    @property
    def narrow(self):
        """Whether ordinary weights underflow."""
        return self.underflow > 2**-100


# A tile's largest P is 2^8 in E4M3, whose subnormals are 2^-9 apart. Its sums keep about 14 bits.
FP8_TENSOR_CORES = Arithmetic(2**-4, 2**-18, 2**-23, 2**-11, 2**-8, fp8=True)


def underflow(dtype):
    """fp16 keeps its subnormals, and a GPU may flush those of wider formats. Squares of the result must fit fp64."""
    return 2**-25 if dtype == torch.float16 else max(torch.finfo(dtype).smallest_normal, 2**-500)


class Softmax(NamedTuple):
    """Exact attention on a dense batch, with k and v for each head or for all, and 0 where no query sees them."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    weights: torch.Tensor  # P before dropout, [B, H, Sq, Sk + 1]: the last column is the sink's
    gains: torch.Tensor | None  # dropout's factor on each P
    tanh: torch.Tensor | None  # the softcap's
    scale: float
    softcap: float | None
    lse: torch.Tensor
    largest_score: torch.Tensor
    depth: torch.Tensor  # how far the row's lowest score lies below its LSE
    slope: torch.Tensor | None = None  # a `score_mod`'s derivative


def output_floor(softmax, arithmetic, score_error=0):
    """[B, H, Sq], before the output is rounded. `score_error` is how far other errors move each row's scores."""
    weights, v = softmax.weights[..., :-1], softmax.v
    kept = weights if softmax.gains is None else weights * softmax.gains
    squares, size = kept.square(), _norm(softmax.out)
    terms = _weighted_squares(squares, v).sqrt()

    if arithmetic.fp8:
        # P is so coarse that the floor must follow the L2 error closely: the more columns, the less that varies. A row
        # whose P all round one way has equal weights, and so no independent errors to add.
        floor = arithmetic.unit * size.maximum((0.5 + 2.5 / math.sqrt(v.shape[3])) * terms)
    else:
        floor = arithmetic.unit * (TAIL * terms + size)
    floor += TAIL * _relative_error(softmax, arithmetic, weights.shape[3]) * (terms + size)
    floor += arithmetic.truncation * size

    # An error in a score moves the output along `v - out`, so a row with one dominant key hardly feels it.
    score_error = score_error + TAIL * _tanh_error(softmax, arithmetic)
    if torch.is_tensor(score_error):
        mixed = squares if softmax.gains is None else weights * kept
        spread = terms**2 - 2 * ((mixed @ v) * softmax.out).sum(3) + (_norm(softmax.weights) * size) ** 2
        floor += score_error.clamp(max=700).expm1() * spread.clamp(min=0).sqrt()
    del squares

    # The forward pass rounds P before it divides by the row's sum, so the largest P is 1 or more.
    if arithmetic.fp8:
        step = arithmetic.underflow * _largest_nearby(weights)
    else:
        step = arithmetic.underflow * softmax.weights.amax(3, keepdim=True)
    if softmax.gains is not None:
        step = step * softmax.gains
    return floor + _underflow_error(kept, v, step, arithmetic)


def gradient_floors(softmax, arithmetic, dout, dlse, out_underflow, kv_heads, bias_shape=None, score_error=0):
    """The squares of the independent errors, by the inputs' names, so that the shares of several calls add up.

    They are [B, H, Sq] for q and the sinks, [B, Hkv, Sk] for k and v, and shaped like the input for the bias. See
    `shared_error` for the rest.
    """
    q, k, v, out = softmax[:4]
    weights, sink = softmax.weights[..., :-1], softmax.weights[..., -1]
    kept = weights if softmax.gains is None else weights * softmax.gains
    q, dout = (torch.where(softmax.lse[..., None] == -math.inf, 0, x) for x in (q.nan_to_num(0, 0, 0), dout))
    group = q.shape[1] // kv_heads
    fp32_error = _relative_error(softmax, arithmetic, max(k.shape[2], group * q.shape[2])) + score_error
    # P comes from a score and from the LSE, and each has its own error.
    relative = (TAIL * (arithmetic.unit + fp32_error + 2 * _tanh_error(softmax, arithmetic)))[..., None]

    def for_keys(errors, terms, rows):
        """Of `termsᵀ rows`, summed over each group of heads."""
        small = _underflow_error(terms.mT, rows, arithmetic.underflow * gain, arithmetic)
        parts = _weighted_squares(errors.mT, rows), small
        squares, small = (part.unflatten(1, (kv_heads, group)).sum(2) for part in parts)
        return (squares.sqrt() + small) ** 2

    gain = 1 if softmax.gains is None or not softmax.gains.numel() else softmax.gains.amax().clamp(min=1)
    floors = {"v": for_keys((kept * relative).square_(), kept, dout)}

    # dS = P (dP - delta). Delta is dout·out, and so has the forward pass's errors: of P, and of the rounded output.
    flows = dout @ v.mT
    if softmax.gains is not None:
        flows *= softmax.gains
    flows *= weights
    delta = flows.sum(3)
    largest_flow = gain * _norm(dout) * _longest(v)
    delta_error = (
        relative[..., 0] * _norm(flows)
        + TAIL * arithmetic.unit * _norm(dout * out)
        + (arithmetic.unit + arithmetic.truncation + TAIL * fp32_error) * delta.abs()
        + TAIL * arithmetic.eps * (2 * largest_flow + dlse.abs())
        + TAIL * out_underflow * _norm(dout)
        + arithmetic.underflow * largest_flow * math.sqrt(k.shape[2])
    )
    dscores = flows.addcmul_(weights, (dlse - delta)[..., None])
    if not arithmetic.narrow:  # a P that is flushed takes its dS with it
        gain = gain + pad((2 * largest_flow + dlse.abs()).flatten(), (0, 1)).max()
    dsinks = sink * (delta_error + relative[..., 0] * (dlse - delta).abs()) + underflow(torch.float32) * delta.abs()
    floors["sinks"] = dsinks.square()

    errors = (dscores * relative).square_()
    if bias_shape is not None:
        shared = weights * delta_error[..., None]
        if bias_shape[-1:] in ((), (1,)):  # then the row's dS may be summed, or found from its sink's
            shared = shared.sum(3, keepdim=True) + dsinks[..., None]
        shared = shared.add_(arithmetic.underflow * gain).square_()
        floors["bias"] = (errors.sum_to_size(bias_shape).sqrt() + shared.sum_to_size(bias_shape).sqrt()) ** 2
    if softmax.slope is not None:
        errors, dscores, weights = errors * softmax.slope**2, dscores * softmax.slope, weights * softmax.slope
    if softmax.tanh is not None:
        # The slope is 1 - tanh², which cancels where the cap bites.
        slope = 1 - softmax.tanh.square().nan_to_num_(0)
        slope_error = 2 * TAIL * (arithmetic.tanh + (fp32_error * (1 + 1 / softmax.softcap)).clamp(max=1))
        errors = (slope * relative).addcmul_((1 - slope).sqrt_(), slope_error[..., None]).mul_(dscores).square_()
        dscores, weights = dscores.mul_(slope), slope.mul_(weights)

    dq = _weighted_squares(errors, k).sqrt() + delta_error * _norm(weights @ k)
    dq += _underflow_error(dscores, k, arithmetic.underflow * gain, arithmetic)
    squares = weights.square()
    dq += TAIL * arithmetic.eps * largest_flow * _weighted_squares(squares, k).sqrt()  # each dP is a sum of its own
    floors["q"] = (softmax.scale * dq) ** 2
    errors.addcmul_(squares, delta_error[..., None] ** 2)
    del squares
    floors["k"] = softmax.scale**2 * for_keys(errors, dscores, q)
    return floors


def shared_error(arithmetic):
    """The relative error that all the terms of a gradient's row can share."""
    return arithmetic.unit + arithmetic.truncation + 8 * TAIL * arithmetic.eps


def _relative_error(softmax, arithmetic, length):
    """[B, H, Sq]. From the sum q·k, the roundings of an exponent, and a sum of `length` terms."""
    products = abs(softmax.scale) * _norm(softmax.q).nan_to_num(0, 0) * _longest(softmax.k)
    exponents = softmax.lse.nan_to_num(neginf=0).abs() + softmax.depth
    return (arithmetic.eps * (4 + 2 * products + exponents + math.sqrt(length) / 2)).clamp(max=1)


def _tanh_error(softmax, arithmetic):
    """Of each row's scores. The hardware's figure is a limit and not a typical error, so it needs no TAIL."""
    return 0 if softmax.softcap is None else arithmetic.tanh / TAIL * softmax.largest_score.clamp(max=softmax.softcap)


def _underflow_error(terms, rows, step, arithmetic):
    """Of `terms @ rows`, if each term may be off by `step`, or by all of itself if that is less."""
    if not arithmetic.narrow:
        step = step.amax(3) if torch.is_tensor(step) and step.dim() and step.shape[3] else step
        return (step * _norm(rows).sum(2, keepdim=True)).expand(terms.shape[:3]) if terms.shape[3] else terms.sum(3)
    lost = terms.clamp(-step, step)
    shared = _norm(lost @ rows)
    return shared + 2 * _weighted_squares(lost.square_(), rows).sqrt()


def _largest_nearby(weights):
    """For each key, at least the largest weight in any run of `FP8_TILE` keys that holds it."""
    keys = weights.shape[3]
    tiles = pad(weights, (FP8_TILE, FP8_TILE + -keys % FP8_TILE)).unflatten(3, (-1, FP8_TILE)).amax(4)
    nearby = tiles[..., :-2].maximum(tiles[..., 1:-1]).maximum(tiles[..., 2:])
    return nearby.repeat_interleave(FP8_TILE, 3)[..., :keys]


def _weighted_squares(squares, rows):
    return (squares @ rows.square().sum(3, keepdim=True))[..., 0]


def _longest(rows):
    """[B, H, 1]"""
    return pad(_norm(rows), (0, 1)).amax(2, keepdim=True)


def _norm(tensor):
    return torch.linalg.vector_norm(tensor, dim=-1)
