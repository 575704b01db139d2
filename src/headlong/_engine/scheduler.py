"""Runs requests through a batch: a waiting one takes the place of each that ends."""

from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import headlong as hl
from headlong._engine.batch import Batch, Request


class Token(NamedTuple):
    request: int  # an index into the requests
    value: int  # NO_TOKEN, and the last, after a failure
    last: bool


class _Readback:
    """One step's tokens on their way to the host. `owners` has the request of each row that took part."""

    def __init__(self, tokens: Tensor, owners: dict[int, int]) -> None:
        self._owners, self._tokens = dict(owners), tokens.to("cpu", non_blocking=True, copy=True)
        self._arrived = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def wait(self) -> list[tuple[int, int, int]]:
        """Return the row, the request and the token of each."""
        if self._arrived is not None:
            self._arrived.synchronize()
        tokens = self._tokens.tolist()
        return [(row, request, tokens[row]) for row, request in self._owners.items()]


def generate(
    batch: Batch, requests: Sequence[Request], stops: Container[int] = (), *, ahead: int | None = None
) -> Iterator[Token]:
    """Yield all the answers' tokens, as they come. An answer ends with one of `stops`, or at its `max_new_tokens`.

    The host queues `ahead` more steps before it waits for one, so that the device never idles. The price is that a
    sequence takes as many steps past its end, whose tokens are dropped. The default is 1 on a GPU, and otherwise 0.
    """
    if ahead is None:
        ahead = 1 if batch.decoder.device.type == "cuda" else 0
    waiting = deque(range(len(requests)))
    running: dict[int, int] = {}  # from row to request
    wanted = [request.max_new_tokens for request in requests]
    readbacks: deque[_Readback] = deque()
    full = False

    while waiting or running:
        if waiting and not full:
            try:
                row, tokens = batch.add(requests[waiting[0]])
            except hl.CacheFullError:
                if not running:
                    raise
                full = True
                continue
            running[row] = waiting.popleft()
            readbacks.append(_Readback(tokens, {row: running[row]}))
        else:
            readbacks.append(_Readback(batch.step(), running))

        if len(readbacks) > ahead:
            for row, request, value in readbacks.popleft().wait():
                if wanted[request]:
                    wanted[request] = 0 if value in stops or value < 0 else wanted[request] - 1
                    if not wanted[request]:
                        batch.remove(row)
                        del running[row]
                        full = False
                    yield Token(request, value, last=not wanted[request])
