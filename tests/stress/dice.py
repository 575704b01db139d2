"""Random choices that cost a bounded number of compilations.

The calls of one *form* agree on all that gives their back end another kernel, and differ in everything else.
"""

import random

from tests.targets import Target


class Dice:
    """The choices for one call. A named choice comes out the same in every call of the form that it belongs to."""

    def __init__(self, target: Target, form: str, call: int) -> None:
        self.target, self._form = target, form
        self.name = f"{form} {call}"
        self._generator = random.Random(self.name)
        self.choose, self.between = self._generator.choice, self._generator.randint

    def seed(self):
        return self._generator.getrandbits(48)

    def form(self, name, options):
        """For what the cuda and triton back ends both compile in."""
        return self._fixed_on(("cuda", "triton"), name, options)

    def signature(self, name, options):
        """For what only Triton compiles in: which tensors a call has, their dtypes, and whether they are aligned."""
        return self._fixed_on(("triton",), name, options)

    def _fixed_on(self, backends, name, options):
        generator = random.Random(f"{self._form} {name}") if self.target.name in backends else self._generator
        return generator.choice(options)
