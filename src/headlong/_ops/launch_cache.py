"""Repeats an eager call whose signature has been seen before, without checking, choosing or planning it again.

The checks and the back end's choices depend on nothing but the signature, and on whether a written tensor overlaps
another, which each repeat tests. Each layer of a model repeats the signature of the first. A call against a cache, or a
sparse one, may also follow one of other sizes: see `resizing`. A call that autograd records skips only its checks here,
and comes back from inside its `autograd.Function`.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._backends.selection import forced_backend, observers
from headlong._core.calls import Repeat, size_class
from headlong._core.checks import PLAIN_TYPES, check_all_allocated
from headlong._core.flattening import leaves, unflatten
from headlong._core.records import data_of, stored_parts
from headlong._core.torch_compat import allocator, is_watched
from headlong._ops.library import Run
from headlong._ops.overlap import extent, overlap
from headlong._ops.resizing import by_token, is_resizable
from headlong._ops.survey import Signature, Survey, are_twins, places_of, survey_for
from headlong._ops.values import checks_wanted

_MOST_SIGNATURES = 512
_MOST_STRUCTURES = 8  # of one function, which a call tries in turn
_LOW_ADDRESS = 2**40  # a tensor with no memory gives its offset in the storage as its address, which is below this

_InFull = Callable[[Any, bool], Sequence[Any]]
_Backend = Callable[[Any], Sequence[Any]]  # from a record to its outputs, and then a `Repeat` or None
_Dispatch = Callable[[Sequence[Any]], Sequence[Any] | None]


class Accesses(NamedTuple):
    """The keys of the arguments that a call writes, and of those that it reads and that may lie in the same memory."""

    written: tuple[Any, ...] = ()
    read: tuple[Any, ...] = ()
    shared: tuple[Any, ...] = ()  # in a sequence of arguments, the keys and values that it attends to
    operands: int = 3  # a call with no more tensors than these has none whose values could be checked


_NO_WRITES = Accesses()


class Checked(NamedTuple):
    """Stands in place of a `Repeat`: the tensors of a call, and the function that goes on with those or their like."""

    tensors: Sequence[Tensor]
    resume: Callable[[tuple[Tensor, ...]], Any]


# From a call's tensors, their addresses and its first two `Sizes` to its outputs. None if they do not lie as it needs.
Entry = Callable[[Sequence[Tensor], list[int], int, int], Any]
_Span = tuple[int, int, int]  # an argument's place, the bytes that it spans, and what each further row adds to those
# The places of two arguments, and the open interval outside which the distance from the first's address to the second's
# is safe for the whole size class. Last, what says from a distance inside it and the rows whether they may overlap.
_Apart = tuple[int, int, int, int, Callable[[int, int], bool]]

_surveys: dict[_InFull, tuple[Survey, ...]] = {}
_entries: dict[tuple[object, ...], Entry] = {}  # by a signature, with its exact sizes unless others may follow it


def clear() -> None:
    _entries.clear()


def execute(
    arguments: Any,
    in_full: _InFull,
    accesses: Accesses = _NO_WRITES,
    trains: bool = False,
    found: list[Entry] | None = None,
) -> Any:
    """Return the outputs of `in_full(arguments, plain)`, which gives them and then a `Repeat` or None.

    `arguments` is a dict or a sequence. Only a call whose first argument is on a GPU is repeated. `plain` is true if
    the call is known not to need the dispatcher, and its tensors to have memory. If it `trains`, it may give a
    `Checked` instead. `found` is set to the entry that repeats it, for a caller who can tell the signature itself.
    """
    if is_watched() or observers:
        return in_full(arguments, False)[:-1]
    values, recording = arguments.values() if type(arguments) is dict else arguments, torch.is_grad_enabled()
    if type(first := next(iter(values))) not in PLAIN_TYPES:
        first = first[0] if type(first) in (list, tuple) and first else data_of(first)
        if type(first) not in PLAIN_TYPES:
            return in_full(arguments, False)[:-1]
    if not first.is_cuda or (recording and not trains and first.requires_grad):
        return in_full(arguments, False)[:-1]

    for survey in (surveys := _surveys.get(in_full, ())):
        if signature := survey(values):
            if survey is not surveys[0]:  # the latest goes first
                _surveys[in_full] = (survey, *(other for other in surveys if other is not survey))
            break
    else:
        if not (signature := _survey_anew(arguments, values, in_full, accesses)):
            return in_full(arguments, False)[:-1]
    key, sizes, tensors, addresses = signature
    if min(addresses) < _LOW_ADDRESS and _lack_memory(tensors):
        return in_full(arguments, False)[:-1]
    if len(tensors) > accesses.operands and checks_wanted(first):
        return in_full(arguments, False)[:-1]

    autocast = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")  # "cuda" is the default
    key, (rows, batch, _) = (key, in_full, forced_backend(), recording, autocast), sizes
    if (entry := _entries.get(key)) and (outputs := entry(tensors, addresses, rows, batch)) is not None:
        if found is not None:
            found[:] = [entry]
        return outputs
    entry = _entries.get((key, sizes)) if rows else None
    if entry and (outputs := entry(tensors, addresses, rows, batch)) is not None:
        return outputs

    plain = not [tensor for tensor in tensors if tensor.is_neg() or (recording and tensor.requires_grad)]
    *outputs, repeat = in_full(arguments, plain)
    if type(repeat) is Checked:
        _remember_checked(key, tensors, repeat)
    elif repeat is not None:
        _remember(arguments, accesses, (key, sizes, tensors, addresses), outputs, repeat)
    return tuple(outputs)


def _survey_anew(arguments: Any, values: Any, in_full: _InFull, accesses: Accesses) -> Signature | None:
    if (survey := survey_for(arguments, accesses.shared)) is None or (signature := survey(values)) is None:
        return None
    _surveys[in_full] = (survey, *_surveys.get(in_full, ()))[:_MOST_STRUCTURES]
    return signature


def _lack_memory(tensors: Sequence[Tensor]) -> bool:
    return any(each.data_ptr() == each.storage_offset() * each.itemsize and each.numel() for each in tensors)


def for_op(record: Any, run: _Backend, accesses: Accesses = _NO_WRITES, dispatch: _Dispatch | None = None) -> Run:
    """Make the body of an op, which takes a flattened `record` that was checked. Later values join the signature.

    With `dispatch` it stands before the op instead, which that calls where the dispatcher is needed.
    """
    names, in_full = list(leaves(record)), in_full_of(record, run, dispatch)
    keys = next((name for name in names if name.endswith("kv.k") or name in ("k", "forward.k")), None)
    shared: tuple[Any, ...] = (keys, f"{keys[:-1]}v") if keys and f"{keys[:-1]}v" in names else ()
    written, read, shared = (tuple(map(names.index, each)) for each in (accesses.written, accesses.read, shared))
    by_index = Accesses(written, read, shared)
    return lambda values: execute(values, in_full, by_index)


def in_full_of(record: Any, run: _Backend, dispatch: _Dispatch | None = None) -> _InFull:
    """Return what `for_op` does with a call that is not repeated."""
    names = list(leaves(record))

    def in_full(values: Sequence[Any], plain: bool) -> Sequence[Any]:
        if not plain:
            if dispatch and (outputs := dispatch(values)):
                return *outputs, None
            check_all_allocated(dict(zip(names, values, strict=False)))
        return run(unflatten(record, iter(values)))

    return in_full


def through_view(repeat: Repeat | None, view: Tensor | None, argument: Tensor) -> Repeat | None:
    """Return `repeat`, with the caller's `argument` in place of a view of it that starts at the same address."""
    if repeat is None or view is None:
        return repeat
    return repeat._replace(tensors=[argument if tensor is view else tensor for tensor in repeat.tensors])


def _remember(
    arguments: Any, accesses: Accesses, signature: Signature, outputs: Sequence[Tensor | None], repeat: Repeat
) -> None:
    key, sizes, inputs, addresses = signature
    places, twins = places_of(inputs, outputs)
    if None in (launched := [places.get(id(tensor)) for tensor in repeat.tensors]):  # a copy, or a cast
        return
    written = stored_parts([arguments[name] for name in accesses.written])
    read = stored_parts(_unpaired([arguments[name] for name in accesses.read])) if written else []

    # Pairs of arguments that must keep the distance between their addresses. The launches cannot tell twins apart.
    tied = [(one, other, 0) for one, other in twins]
    # Caches may overlap only since the tokens and scales do too.
    if len(written) > 1 and any(overlap(*both) for both in combinations(written, 2)):
        pairs = [(places[id(one)], places[id(other)]) for one, other in combinations(inputs, 2) if overlap(one, other)]
        tied += [(one, other, addresses[other] - addresses[one]) for one, other in pairs]

    rows = sizes[0]
    resized = repeat.resized if rows and is_resizable(arguments) else None
    growing = set(map(id, _unpaired(map(arguments.get, by_token(arguments))))) if resized else set()
    if any(id(inputs[one]) in growing or id(inputs[other]) in growing for one, other, _ in tied):
        resized, growing = None, set()
    spans = [(places[id(x)], extent(x), x.stride(0) * x.itemsize if id(x) in growing else 0) for x in (*written, *read)]
    apart = [
        _apart(one, other, addresses, rows)
        for index, one in enumerate(spans[: len(written)])
        for other in spans[index + 1 :]
    ]
    makers = [None if output is None else _maker(output, bool(resized)) for output in outputs]
    entry = _repeater(repeat._replace(tensors=(), resized=resized), itemgetter(*launched), makers, tied, apart)
    _keep((key, sizes) if rows and not resized else key, entry)


def _repeater(
    repeat: Repeat,
    pick: Callable[[list[int]], Any],
    makers: Sequence[Callable[[int], Tensor] | None],
    tied: Sequence[tuple[int, int, int]],
    apart: Sequence[_Apart],
) -> Entry:
    """`pick` goes from the addresses of the arguments and outputs to those of the launches."""
    _, launch, resized, holds = repeat

    def entry(tensors: Sequence[Tensor], addresses: list[int], rows: int, batch: int) -> Any:
        if holds and not holds():
            return None
        for one, other, distance in tied:  # plain loops take half the time of `all`
            if addresses[other] - addresses[one] != distance:
                return None
        for one, other, low, high, collide in apart:
            if low < addresses[other] - addresses[one] < high and collide(addresses[other] - addresses[one], rows):
                return None
        outputs = []
        for make in makers:
            outputs.append(output := make and make(rows))
            addresses.append(0 if output is None else output.data_ptr())
        resized(pick(addresses), rows, batch) if resized else launch(pick(addresses))
        return tuple(outputs)

    return entry


def _apart(first: _Span, second: _Span, addresses: Sequence[int], first_rows: int) -> _Apart:
    """Two arguments whose memory interleaves were found not to overlap, but only at that distance and those sizes."""
    (one, one_bytes, one_row_bytes), (other, other_bytes, other_row_bytes) = first, second
    checked = addresses[other] - addresses[one]

    def bounds(rows: int) -> tuple[int, int]:
        return -other_bytes - (rows - first_rows) * other_row_bytes, one_bytes + (rows - first_rows) * one_row_bytes

    def collide(distance: int, rows: int) -> bool:
        low, high = bounds(rows)
        return low < distance < high and (distance != checked or (low, high) != (-other_bytes, one_bytes))

    return one, other, *bounds(size_class(first_rows)), collide


def _remember_checked(key: tuple[object, ...], inputs: Sequence[Tensor], checked: Checked) -> None:
    """Autograd follows the tensors themselves, so arguments that were one tensor must again be one."""
    places, twins = places_of(inputs)
    if None in (used := [places.get(id(tensor)) for tensor in checked.tensors]):  # a view, or a cast
        return
    pick, resume = itemgetter(*used), checked.resume

    def entry(tensors: Sequence[Tensor], addresses: list[int], rows: int, batch: int) -> Any:
        return resume(pick(tensors)) if not twins or are_twins(tensors, twins) else None

    _keep(key, entry)


def _keep(key: tuple[object, ...], entry: Entry) -> None:
    if len(_entries) >= _MOST_SIGNATURES:
        _entries.clear()
    _entries[key] = entry


def _unpaired(values: Iterable[Any]) -> list[Any]:
    return [part for value in values for part in (value if type(value) in (tuple, list) else (value,))]


def _maker(output: Tensor, resizable: bool) -> Callable[[int], Tensor]:
    """Return what allocates a tensor like `output`, which is contiguous or a transposed LSE, for a number of rows."""
    allocate, shape, strides, dtype = allocator(output.device), tuple(output.shape), output.stride(), output.dtype
    if not resizable:
        return lambda rows: allocate(shape, strides, dtype)
    # A packed LSE is the only output with two dimensions, and the only one whose rows do not come first.
    if len(shape) != 2:
        return lambda rows: allocate((rows, *shape[1:]), strides, dtype)
    transposed = not output.is_contiguous()
    return lambda rows: allocate((shape[0], rows), strides if transposed else (rows, 1), dtype)
