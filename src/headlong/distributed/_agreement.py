"""Making one rank's bad or differing arguments an error on every rank, where they would otherwise be a hang."""

import hashlib
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from headlong._core import checks
from headlong.distributed._peers import Peers, never_saved

# The groups whose ranks have shown that `shard` used the same layout on all of them.
_agreed_on_layout: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


@contextmanager
def agreement(peers: Peers, function: str, check: bool, infers_layout: bool) -> Iterator[dict[str, object]]:
    """Wrap a rank's own checks, which put all that the ranks must have in common into the dictionary.

    `check=False` vouches for the arguments, and an inferred layout is none of them, so it is compared once regardless.
    """
    facts: dict[str, object] = {"the function": function}
    shared = peers.size > 1 and (check is not False or (infers_layout and peers.group not in _agreed_on_layout))
    try:
        checks.check_flag("check", check)
        yield facts
    except Exception as error:
        if shared:  # as a built-in error, which is sure to survive pickling
            kind = next((kind for kind in (TypeError, ValueError) if isinstance(error, kind)), RuntimeError)
            _reports(peers, kind(str(error)), infers_layout)
        raise
    if not shared:
        return
    reports = _reports(peers, {name: repr(value) for name, value in facts.items()}, infers_layout)
    if infers_layout and not reports:  # on every rank or on none
        _agreed_on_layout.add(peers.group)
    for rank, report in enumerate(reports):
        if isinstance(report, Exception):
            raise type(report)(f"on rank {rank} of the group, {report}")
    for rank, report in enumerate(reports):
        for name, value in report.items():
            if value != reports[0][name]:
                raise ValueError(
                    f"{name} is {reports[0][name]} on rank 0 of the group and {value} on rank {rank}; "
                    "it must be the same on every rank"
                )


def _reports(peers: Peers, own: dict[str, str] | Exception, infers_layout: bool) -> list[Any]:
    """Gather every rank's report, or none if all have the same facts, which one small all-reduce shows."""
    digest = int.from_bytes(hashlib.blake2b(repr((own, infers_layout)).encode(), digest_size=7).digest(), "little")
    # On the host if the group allows, since reading a GPU's tensor waits for all the kernels queued before it.
    device = "cpu" if "cpu" in peers.libraries else next(iter(peers.libraries))
    with never_saved():
        summary = torch.tensor([digest, -digest, isinstance(own, Exception)], dtype=torch.int64, device=device)
        dist.all_reduce(summary, dist.ReduceOp.MAX, group=peers.group)
        if summary.tolist() == [digest, -digest, 0]:
            return []
        reports: list[Any] = [None] * peers.size
        dist.all_gather_object(reports, own, group=peers.group)
        return reports
