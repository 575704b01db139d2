"""Code written for FlashAttention-2, run on Headlong: a padded batch with gradients, then decoding from a cache.

Both are compared with PyTorch's attention. It uses a GPU if there is one.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

import headlong.integrations.flash_attn

headlong.integrations.flash_attn.install()  # before anything imports flash_attn

from flash_attn import flash_attn_varlen_qkvpacked_func, flash_attn_with_kvcache  # noqa: E402
from flash_attn.bert_padding import pad_input, unpad_input  # noqa: E402

BATCH, LENGTH, HEADS, HEAD_DIM = 3, 48, 4, 64


def main() -> None:
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    qkv = torch.randn(BATCH, LENGTH, 3, HEADS, HEAD_DIM, device=device, dtype=dtype, requires_grad=True)
    lengths = torch.tensor([48, 17, 30], device=device, dtype=torch.int32)
    mask = torch.arange(LENGTH, device=device) < lengths[:, None]
    plain = scaled_dot_product_attention(*qkv.float().permute(2, 0, 3, 1, 4), is_causal=True).transpose(1, 2)

    # Training: drop the padding, attend, and put it back.
    tokens, indices, cu_seqlens, max_seqlen, _ = unpad_input(qkv, mask)
    packed = flash_attn_varlen_qkvpacked_func(tokens, cu_seqlens, max_seqlen, causal=True)
    out = pad_input(packed, indices, BATCH, LENGTH)
    report("Output", out[mask], plain[mask])
    report("Gradient", *(torch.autograd.grad(result[mask].sum(), qkv)[0] for result in (out, plain)))

    # Decoding: the cache has all but each sequence's last token, which the call appends.
    with torch.no_grad():
        last = torch.arange(BATCH, device=device), lengths - 1
        k_cache, v_cache = qkv[:, :, 1].clone(), qkv[:, :, 2].clone()
        k_cache[last] = v_cache[last] = 0
        q, k, v = qkv[last][:, None].unbind(2)
        step = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths - 1, causal=True)
    report("Decoded token", step[:, 0], plain[last])


def report(name: str, ours: torch.Tensor, plain: torch.Tensor) -> None:
    print(f"{name}: relative difference from PyTorch {((ours - plain).norm() / plain.norm()).item():.1e}")


if __name__ == "__main__":
    main()
