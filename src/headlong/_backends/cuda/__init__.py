"""CUDA C++ kernels, compiled at first use by NVRTC.

`registry` says what each kernel in `kernels` serves. An operation's module here picks its kernels and names their
arguments, itself or through a launcher in `sm90`, and `jit` compiles, packs and launches.
"""
