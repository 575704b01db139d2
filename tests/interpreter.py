"""Mends for Triton's interpreter, which runs the Triton kernels where there is no GPU."""

import dataclasses

import numpy
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, interpreter_builder


def mend():
    _keep_comparisons_boolean()
    _keep_scalars_indices()
    _pass_over_nans()
    _patch_the_language_once()
    # A fifth of its time goes to overflow checks that it asserts only under `debug`.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)


def _keep_comparisons_boolean():
    """The interpreter gives a comparison its operands' type. So a scalar one spreads into a tensor of integers, which
    Triton 3.9 refuses as a mask."""

    def create_splat(self, shape, scalar, original=InterpreterBuilder.create_splat):
        return original(self, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == numpy.bool_ else scalar)

    InterpreterBuilder.create_splat = create_splat


def _keep_scalars_indices():
    """Its scalars are arrays of one element, which Triton 3.6 passes to `int`, and NumPy 2.4 refuses."""

    def patch(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _pass_over_nans():
    """On a GPU, `maximum` and `minimum` of a number and NaN give the number. In Triton 3.6's interpreter, NaN."""
    InterpreterBuilder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, numpy.fmax)
    InterpreterBuilder.create_minnumf = lambda self, left, right: self.binary_op(left, right, numpy.fmin)


def _patch_the_language_once():
    """It patches all of `triton.language` at each call of a device function, which takes half its time. Once a launch
    is enough, for our functions and for Triton's own."""
    packages = set()

    def run(self, *arguments, original=InterpretedFunction.run, **keywords):
        packages.clear()
        return original(self, *arguments, **keywords)

    def call(self, *arguments, original=InterpretedFunction.__call__, **keywords):
        if (package := self.fn.__module__.partition(".")[0]) in packages:
            return self.rewrite()(*arguments, **keywords)
        packages.add(package)
        return original(self, *arguments, **keywords)

    InterpretedFunction.run, InterpretedFunction.__call__ = run, call
