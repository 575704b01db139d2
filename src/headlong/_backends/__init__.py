"""The back ends, one folder each, and the choice between them.

Every folder has one module for each operation (`forward`, `merge`), and each of those is a `selection.Operation`.
"""
