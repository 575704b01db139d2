"""A mend for Triton's interpreter, which runs the Triton kernels where there is no GPU."""

import numpy
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def keep_comparisons_boolean():
    """The interpreter gives a comparison its operands' type. So a scalar one spreads into a tensor of integers, which
    Triton 3.9 refuses as a mask."""

    def create_splat(self, shape, scalar, original=InterpreterBuilder.create_splat):
        return original(self, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == numpy.bool_ else scalar)

    InterpreterBuilder.create_splat = create_splat
