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
        """For what the cuda and triton back ends both compile in. Within a call, a name always has one answer."""
        scope = self.name if self.target.name == "torch" else self._form
        return random.Random(f"{scope} {name}").choice(options)

    def signature(self, name, options):
        """For what only Triton compiles in: which tensors a call has, their dtypes, and whether they are aligned."""
        return self.form(name, options) if self.target.name == "triton" else self.choose(options)
