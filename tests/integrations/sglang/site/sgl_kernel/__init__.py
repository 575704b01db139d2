"""Stands in for SGLang's compiled kernels. On a CPU without AMX it imports many, and calls only a few to speculate.

Where SGLang has the same kernel in Triton, the interpreter runs that.
"""

import ctypes


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **keywords):
        raise NotImplementedError(f"the stand-in for sgl_kernel lacks {name}")

    return missing


def build_tree_kernel_efficient_cpu(*arguments):
    from sglang.kernels.ops.speculative.spec_tree import sgl_build_tree_kernel_triton

    sgl_build_tree_kernel_triton(*arguments)


def verify_tree_greedy_cpu(**keywords):
    from sglang.kernels.ops.speculative.spec_tree import verify_tree_greedy_triton

    verify_tree_greedy_triton(*keywords.values())


def assign_req_to_token_pool_cpu(requests, req_to_token, starts, ends, slots, width):
    first = 0
    for request, start, end in zip(requests.tolist(), starts.tolist(), ends.tolist(), strict=True):
        req_to_token[request, start:end] = slots[first : first + end - start]
        first += end - start


def assign_extend_cache_locs_cpu(requests, req_to_token, starts, ends, out, width):
    first = 0
    for request, start, end in zip(requests.tolist(), starts.tolist(), ends.tolist(), strict=True):
        out[first : first + end - start] = req_to_token[request, start:end]
        first += end - start


def assign_draft_cache_locs_contiguous_cpu(requests, req_to_token, starts, out, width, topk, steps):
    assign_extend_cache_locs_cpu(requests, req_to_token, starts, starts + topk * steps, out, width)


def fill_bonus_tokens_cpu(tokens, counts, out, stride):
    out.copy_(tokens.view(-1, stride).gather(1, counts[:, None].long() - 1)[:, 0])


def fill_accept_out_cache_loc_cpu(accepted, slots, out):
    kept = accepted[accepted >= 0]
    out[: len(kept)] = slots[kept]


def copy_all_layer_kv_cache_cpu(addresses, strides, targets, sources):
    for address, stride in zip(addresses.tolist(), strides.tolist(), strict=True):
        rows = [ctypes.string_at(address + source * stride, stride) for source in sources.tolist()]
        for target, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + target * stride, row, stride)
