"""Which kernels a call launches."""

import torch
from torch.profiler import ProfilerActivity, profile


def launched(function):
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        function()
        torch.cuda.synchronize()
    events = sorted(recorded.events(), key=lambda event: event.time_range.start)
    return [event.name for event in events if event.device_type.name == "CUDA"]
