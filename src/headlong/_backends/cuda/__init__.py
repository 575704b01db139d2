"""CUDA C++ kernels for Hopper, compiled at first use by NVRTC.

A call goes from its operation's module here to a kernel in `kernels`, by way of `runtime`, which compiles and launches.
An operation with one simple kernel packs that kernel's arguments itself. The attention kernels serve several
operations, so each has a module in `launchers`, beside the pure functions that choose its tiles.
"""
