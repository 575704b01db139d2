"""Calls on a GPU whose inputs are made, and whose results are checked, on the CPU.

An oracle is hundreds of small kernels and dozens of waits. They take long where many processes share a GPU, and
longer under a sanitizer. This way the GPU gets a few copies and Headlong's own kernels.
"""

import copy
import dataclasses

import torch
from torch.nn.attention.flex_attention import BlockMask


def remote(function, device, writes=False):
    """`function`, run on `device` with copies of its arguments that have the same strides and gaps.

    If it `writes`, all their memory is copied back, and must be if it returns one of them. Arguments that are on the
    device already are passed as they are.
    """

    def call(*positional, **named):
        originals = {}  # by the id of the copy
        there, back = _Mover(device), _Mover("cpu")

        def send(tensor):
            moved = there(tensor)
            originals[id(moved)] = tensor
            return moved

        sent = map_tensors(send, (positional, named))
        _poison_free_memory(device)
        result = function(*sent[0], **sent[1])
        if not there.storages:
            return result
        for original, moved in there.storages.values() if writes else ():
            original.copy_(moved)
        return map_tensors(lambda x: originals[id(x)] if id(x) in originals else back(x), result)

    return call


def map_tensors(function, value):
    """`value`, with `function` applied to each tensor in it."""
    if torch.is_tensor(value):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map_tensors(function, item) for item in value)
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **map_tensors(function, vars(value)))
    if isinstance(value, BlockMask):  # but for what its function captures
        value = copy.copy(value)
        vars(value).update(map_tensors(function, vars(value)))
    return value


def storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def viewing(memory, tensor, offset=0):
    """A tensor like this one, in `memory` from `offset` bytes on."""
    start = offset // tensor.itemsize + tensor.storage_offset()
    empty = torch.empty(0, dtype=tensor.dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), start, tensor.shape, tensor.stride())


class _Mover:
    """Copies whole storages, each once, so that views of one buffer stay so, and one tensor stays one."""

    def __init__(self, device):
        self.device, self.storages, self._moved = device, {}, {}

    def __call__(self, tensor):
        if tensor.device.type == self.device:
            return tensor
        memory = storage_bytes(tensor)
        key = memory.data_ptr(), len(memory)
        if key not in self.storages:
            self.storages[key] = memory, memory.to(self.device)
        return self._moved.setdefault(id(tensor), (tensor, viewing(self.storages[key][1], tensor)))[1]


def _poison_free_memory(device):
    """As `inputs.poison`, but it asks the driver for nothing, since that makes every process on the GPU wait."""
    if device == "cuda":
        stream = torch.cuda.current_stream().cuda_stream
        segments = [segment for segment in torch.cuda.memory_snapshot() if segment["stream"] == stream]
        sizes = []
        for segment in segments:
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                # A request for more than 1 MiB would go to the other pool.
                sizes += [2**20, size - 2**20] if segment["segment_type"] == "small" and size > 2**20 else [size]
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sorted(sizes, reverse=True)]
        del blocks
