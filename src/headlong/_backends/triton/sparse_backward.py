"""Sparse attention."""


def decline(call: object) -> str | None:
    return "it has no kernel for sparse attention"


run = None
