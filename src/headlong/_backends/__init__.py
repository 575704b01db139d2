"""The back ends, one folder each, and the choice between them.

Each folder has a module for each of `selection.OPERATIONS`, which is a `selection.Operation`. No back end imports
another.
"""
