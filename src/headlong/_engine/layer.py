"""One layer of the decoder: four matrix products, one `attention_step` and four small kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import headlong as hl


class Projection:
    """Linear layers that read the same input, as one matrix product."""

    def __init__(self, *parts: Any) -> None:
        self.weight = _join([part.weight for part in parts])
        self.bias = None if parts[0].bias is None else _join([part.bias for part in parts])

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        """The product adds itself to the residual, which saves a launch."""
        residual.addmm_(x, self.weight.T)
        if self.bias is not None:
            residual.add_(self.bias)


def _join(parameters: list[Tensor]) -> Tensor:
    """The parameters become views of the result, so that the weights are held once and their model still runs."""
    if len(parameters) == 1:
        return parameters[0].detach()
    joined = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, view in zip(parameters, joined.split([len(one) for one in parameters]), strict=True):
        parameter.data = view
    return joined


class Norm:
    def __init__(self, source: Any) -> None:
        self.weight, self.eps = source.weight.detach(), source.variance_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.shape, self.weight, self.eps)


class Layer:
    def __init__(self, source: Any, window: int | None) -> None:
        attention, mlp, config = source.self_attn, source.mlp, source.self_attn.config
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.window = window
        self.attention_norm, self.mlp_norm = Norm(source.input_layernorm), Norm(source.post_attention_layernorm)
        self.qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = Projection(attention.o_proj)
        self.gate_and_up, self.down = Projection(mlp.gate_proj, mlp.up_proj), Projection(mlp.down_proj)
        self.qk_norm = None
        if hasattr(attention, "q_norm"):
            weights = attention.q_norm.weight.detach(), attention.k_norm.weight.detach()
            self.qk_norm = hl.QKNorm(*weights, eps=config.rms_norm_eps)

    def project(self, x: Tensor, batch: int) -> list[Tensor]:
        """From [B * S, hidden] to q, k and v, which are [B, S, heads, D] slices of one buffer."""
        fused = self.qkv(self.attention_norm(x))
        return list(fused.view(batch, len(x) // batch, sum(self.heads), -1).split(self.heads, dim=2))

    def finish(self, x: Tensor, attended: Tensor) -> None:
        """Add the attention's output, [B, S, H, D], to `x`, and then the MLP's."""
        self.output.add_to(x, attended.view(len(x), -1))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=1)
        self.down.add_to(x, silu(gate).mul_(up))
