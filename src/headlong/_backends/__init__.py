"""The back ends, one folder each, and the choice between them.

Every folder has a `selection.Operation` for each operation: the modules `forward`, `merge`, `paged` and `store`.
"""
