"""What the back end needs of a device."""

import functools
import sys

import torch

from headlong._backends.cuda.runtime.rehearsal import rehearsing

SHARED_BYTES = 227 * 1024  # the most that a block may have on Hopper

# What a kernel can count on finding again in the L2 cache. Each half of that keeps its own copy of what its
# multiprocessors read, and other tensors stream through it too.
CACHED_BYTES = 16 << 20

_REHEARSED_MULTIPROCESSORS = 132  # they size grids, and choose no kernel


def unsuitable(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, or None if they can."""
    return None if rehearsing() else _unsuitable(device)


def multiprocessors(device: int) -> int:
    return _REHEARSED_MULTIPROCESSORS if rehearsing() else _multiprocessors(device)


@functools.cache
def _unsuitable(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return (
            f"it needs an NVIDIA Hopper GPU, and the tensors are on {'an AMD GPU' if device.type == 'cuda' else device}"
        )
    properties = torch.cuda.get_device_properties(device)
    if (properties.major, properties.minor) != (9, 0):
        return f"it needs a Hopper GPU (compute capability 9.0), and {device} is an {properties.name}"
    if sys.platform != "linux":
        return "it needs Linux"
    return None


@functools.cache
def _multiprocessors(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
