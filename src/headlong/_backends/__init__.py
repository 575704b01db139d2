"""The back ends, one folder each, and the choice between them.

Each folder has a module for each operation, which is a `selection.Operation`: `forward`, `backward`, `paged`, `step`,
`store`, `rotate`, `rotate_backward`, `merge` and `quantize`. No back end imports another.
"""
