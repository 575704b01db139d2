"""CUDA C++ kernels for Hopper, compiled at first use by NVRTC."""
