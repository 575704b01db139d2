"""Triton kernels, for every call on any GPU that Triton supports."""
