"""A user's `score_mod` or `mask_mod`, on its way to the kernels.

    tracing       runs the function on stand-ins, and writes down its PyTorch operators as text
    operators     gives each of those its dtype and its meaning
    lowering      reads that text as a graph of a few primitives
    derivatives   extends a graph with its derivatives
    graph         is what the back ends evaluate, or turn into kernel source

The text is a field of the `Spec`, so it passes through `torch.library` ops and keys the launch cache.
"""
