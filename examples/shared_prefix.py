"""A batch that shares a prefix, such as a system prompt, reads it once: two calls and `merge_states`."""

import torch

import headlong as hl


def shared_prefix_attention(q, k_cache, v_cache, prefix_length, prefix_pages, own_lengths, own_pages):
    """Attend to a shared prefix, and then causally to each sequence's own keys, which include its new tokens.

    q is `[B, Sq, H, D]`. `prefix_length` is `[1]` and `prefix_pages` is `[1, pages]`. `own_lengths` and `own_pages` are
    the `seq_lens` and `block_table` of what follows the prefix. Windows and ALiBi depend on a query's position, which
    the first call does not know, so they need the single call. Give sinks to the second call alone.
    """
    # Every query sees the whole prefix, so the batch's queries are one sequence, with no causal mask.
    prefix, prefix_lse = hl.paged_attention(
        q.flatten(0, 1)[None], k_cache, v_cache, prefix_length, prefix_pages, causal=False, return_lse=True
    )
    own, own_lse = hl.paged_attention(q, k_cache, v_cache, own_lengths, own_pages, return_lse=True)
    prefix_lse = prefix_lse[0].unflatten(1, q.shape[:2]).transpose(0, 1)  # [1, H, B·Sq] as [B, H, Sq]
    return hl.merge_states([prefix.view_as(own), own], [prefix_lse, own_lse])[0]


def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.manual_seed(0)
    batch, page_size, shared, own = 8, 16, 32, 4  # 32 shared pages, and up to 4 more for each sequence
    pages = torch.randperm(shared + batch * own, device=device).int()
    k_cache, v_cache = torch.randn(2, len(pages), page_size, 2, 64, device=device, dtype=dtype)
    q = torch.randn(batch, 1, 8, 64, device=device, dtype=dtype)
    block_table = torch.cat([pages[:shared].expand(batch, -1), pages[shared:].view(batch, own)], 1)
    prefix_length = pages.new_tensor([shared * page_size])
    seq_lens = prefix_length + torch.randint(1, own * page_size + 1, (batch,), device=device).int()

    # An engine works these out once a step, for all layers.
    parts = prefix_length, block_table[:1, :shared], seq_lens - prefix_length, block_table[:, shared:]
    out = shared_prefix_attention(q, k_cache, v_cache, *parts)
    expected = hl.paged_attention(q, k_cache, v_cache, seq_lens, block_table)
    print(f"Against the single call: largest difference {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
