"""Trains a small grouped-query decoder on bytes of text, with Headlong and with PyTorch's attention side by side.

Both runs start from the same weights and see the same batches, so their losses differ only through rounding.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import headlong as hl

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # q is [B, S, H, D]; k and v are [B, S, Hkv, D]


def headlong_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return hl.attention(q, k, v, causal=True)


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    batch: int


GPU_SIZES = Sizes(layers=4, width=512, heads=8, kv_heads=2, head_dim=128, context=8192, batch=4)
CPU_SIZES = Sizes(layers=2, width=128, heads=4, kv_heads=2, head_dim=32, context=128, batch=4)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, attention: Attention) -> None:
        super().__init__()
        width, self.head_dim, self.attention = sizes.width, sizes.head_dim, attention
        self.heads = [sizes.heads, sizes.kv_heads, sizes.kv_heads]
        self.qkv = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, sum(self.heads) * self.head_dim))
        self.project = nn.Linear(sizes.heads * self.head_dim, width)
        self.mlp = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

        frequencies = 10000 ** (-torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.arange(sizes.context)[:, None, None] * frequencies  # [S, 1, D / 2]
        self.rope = nn.Buffer(torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def rotate(self, x: Tensor) -> Tensor:
        (cos, sin), (first, second) = self.rope.to(x.dtype), x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).split(self.heads, dim=2)
        x = x + self.project(self.attention(self.rotate(q), self.rotate(k), v).flatten(2))
        return x + self.mlp(x)


class Run:
    """One model and its optimiser, with the loss and the time of each step so far."""

    def __init__(self, sizes: Sizes, attention: Attention, steps: int, device: str) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Embedding(256, sizes.width),
            *(Layer(sizes, attention) for _ in range(sizes.layers)),
            nn.RMSNorm(sizes.width),
            nn.Linear(sizes.width, 256),
        ).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.25 / sizes.width, (0.9, 0.95), fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda t: min((t + 1) / 20, 1 - t / steps))
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: Tensor) -> None:
        start = time.perf_counter()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = F.cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.losses.append(loss.item())  # waits for the whole step
        self.seconds.append(time.perf_counter() - start)


def read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {str(path)!r}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"Cannot read {str(path)!r}: it is not UTF-8 text.")
    if not text.strip():
        sys.exit(f"{str(path)!r} holds no text.")
    return text


def main() -> None:
    device, sizes = ("cuda", GPU_SIZES) if torch.cuda.is_available() else ("cpu", CPU_SIZES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 text (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=300, help="(default: %(default)s)")
    parser.add_argument("--context", type=int, default=sizes.context, help="bytes a sequence (default: %(default)s)")
    parser.add_argument("--batch", type=int, default=sizes.batch, help="sequences a step (default: %(default)s)")
    options = parser.parse_args()
    if min(options.steps, options.context, options.batch) < 1:
        parser.error("--steps, --context and --batch must be at least 1")
    sizes = sizes._replace(context=options.context, batch=options.batch)

    text = bytearray("\n".join(map(read, options.files) if options.files else topics.values()), "utf-8")
    if len(text) <= sizes.context:
        sys.exit(f"The text is too short: it has {len(text)} bytes, and needs more than --context, {sizes.context}.")
    sequences = torch.frombuffer(text, dtype=torch.uint8).unfold(0, sizes.context + 1, 1)  # one from each byte on

    ours, theirs = (
        Run(sizes, attention, options.steps, device) for attention in (headlong_attention, pytorch_attention)
    )
    print(f"{len(text)} bytes of text on {device}; {sizes}")
    print("step  Headlong   PyTorch")
    for step in range(1, options.steps + 1):
        tokens = sequences[torch.randint(len(sequences), (sizes.batch,))].to(device, torch.int64)
        ours.step(tokens)
        theirs.step(tokens)
        if step in (1, options.steps) or step % 20 == 0:
            print(f"{step:4}  {ours.losses[-1]:8.4f}  {theirs.losses[-1]:8.4f}", flush=True)

    gap = (torch.tensor(ours.losses) - torch.tensor(theirs.losses)).abs().max()
    print(f"Largest gap between the losses: {gap:.2g}")
    ours_ms, theirs_ms = (1e3 * statistics.median(run.seconds) for run in (ours, theirs))
    print(f"Median step: {ours_ms:.2f} ms with Headlong, {theirs_ms:.2f} ms with PyTorch")
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k = (
        torch.empty(sizes.batch, sizes.context, heads, sizes.head_dim, dtype=dtype, device=device)
        for heads in (sizes.heads, sizes.kv_heads)
    )
    print(f"Headlong's back end: {hl.explain(hl.attention, q, k, k, causal=True).backend}")


if __name__ == "__main__":
    main()
