"""Two ways to put Headlong in place of PyTorch's `scaled_dot_product_attention`, each compared with PyTorch's own."""

import torch
import torch.nn.functional as F
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl

from headlong.integrations import sdpa

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)
q, k, v = (torch.randn(2, heads, 256, 64, device=device, dtype=dtype) for heads in (8, 2, 2))
expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

# In your own code, call Headlong's function. It takes the same arguments, on any device.
out = sdpa.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
print(f"Headlong's function: largest difference {(out - expected).abs().max():.1e}")

# For code that you cannot change, make Headlong PyTorch's flash attention, which only a GPU uses.
if device == "cuda":
    sdpa.register()
    activate_flash_attention_impl("headlong")
    torch.backends.cuda.enable_cudnn_sdp(False)  # or PyTorch prefers cuDNN on Hopper

    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    print(f"PyTorch's function on Headlong: largest difference {(out - expected).abs().max():.1e}")

    restore_flash_attention_impl()
    torch.backends.cuda.enable_cudnn_sdp(True)
