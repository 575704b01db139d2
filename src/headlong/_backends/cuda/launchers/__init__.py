"""From a checked call to the launches of the attention kernels, which `forward` and `paged` choose among."""
