"""The kernels, and the steps that they share. Each step's arguments are one named tuple, defined beside it.

A field that is None removes its code at compile time. Triton evaluates parameters' annotations as kernel code, so
unions and generics among them are quoted.

A tuple that mixes tuples with other values closes with a field `end` that is always None. Triton 3.6 fills in values,
then constants, and notes a tuple's type only as it sets a direct field, so without one the inner types would be stale.
Nor can it compare such a tuple with None, so a step that is optional has a tuple whose fields are all None.
"""
