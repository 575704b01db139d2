"""What the back end needs of a device."""

import functools
import importlib.util
import sys

import torch

SHARED_BYTES = 227 * 1024  # the most that a block may have on Hopper

# What a kernel can count on finding again in the L2 cache. Each half of that keeps its own copy of what its
# multiprocessors read, and other tensors stream through it too.
CACHED_BYTES = 16 << 20


@functools.cache
def unsuitable(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, or None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return (
            f"it needs an NVIDIA Hopper GPU, and the tensors are on {'an AMD GPU' if device.type == 'cuda' else device}"
        )
    properties = torch.cuda.get_device_properties(device)
    if (properties.major, properties.minor) != (9, 0):
        return f"it needs a Hopper GPU (compute capability 9.0), and {device} is an {properties.name}"
    if sys.platform != "linux":
        return "it needs Linux"
    if importlib.util.find_spec("cuda") is None or importlib.util.find_spec("cuda.bindings") is None:
        return "it needs the package cuda-bindings, which is not installed"
    return None


@functools.cache
def multiprocessors(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
