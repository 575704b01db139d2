"""From a kernel's source and named arguments to a launch: NVRTC, the disk cache and the driver."""
