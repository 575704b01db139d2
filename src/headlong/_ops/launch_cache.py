"""Repeats an eager call whose signature has been seen before, without checking, choosing or planning it again.

The checks and the back end's choices depend on nothing but the signature, and on whether a written tensor overlaps
another, which each repeat tests. Each layer of a model repeats the signature of the first. A call against a cache, or a
sparse one, may also follow one of other sizes: see `resizing`. A call that autograd records skips only its checks here,
and comes back from inside its `autograd.Function`.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._backends.selection import forced_backend, observers
from headlong._core.calls import Repeat
from headlong._core.checks import PLAIN_TYPES, check_all_allocated
from headlong._core.flattening import leaves, unflatten
from headlong._core.records import data_of, stored_parts
from headlong._core.torch_compat import is_watched
from headlong._ops.library import Run
from headlong._ops.overlap import extent, overlap
from headlong._ops.resizing import by_token, is_resizable
from headlong._ops.survey import Signature, Survey, survey_for
from headlong._ops.values import checks_wanted

_MOST_SIGNATURES = 512
_MOST_STRUCTURES = 8  # of one function, which a call tries in turn
_LOW_ADDRESS = 2**40  # a tensor with no memory gives its offset in the storage as its address, which is below this

_InFull = Callable[[Any, bool], Sequence[Any]]


class Accesses(NamedTuple):
    """The keys of the arguments that a call writes, and of those that it reads and that may lie in the same memory."""

    written: tuple[Any, ...] = ()
    read: tuple[Any, ...] = ()
    shared: tuple[Any, ...] = ()  # in a sequence of arguments, the keys and values that it attends to


_NO_WRITES = Accesses()


class Checked(NamedTuple):
    """Stands in place of a `Repeat`: a call's flattened record, and the function that takes it from there."""

    values: Sequence[Any]
    resume: Callable[[list[Any]], Any]


class _Entry(NamedTuple):
    """What is kept of the call that was checked. Arguments go by their places among its tensors."""

    rows: int  # its first size, if it is against a cache
    makers: Sequence[Callable[[Tensor], Tensor] | None]  # of each output, from the first argument
    # Pairs of arguments, and the distance from the first's address to the second's.
    tied: Sequence[tuple[int, int, int]]  # those that must keep that distance
    # Those that need not, outside an open interval. Last, what each further row adds to either end of that.
    apart: Sequence[tuple[int, int, int, int, int, int, int]]
    pick: Callable[[list[int]], Any]  # from the addresses of the arguments and outputs to those of the launches
    launch: Callable[[tuple[int, ...]], None]
    resized: Callable[[tuple[int, ...], int, int], None] | None
    holds: Callable[[], bool] | None


_surveys: dict[_InFull, tuple[Survey, ...]] = {}
_entries: dict[tuple[object, ...], _Entry] = {}  # by a signature, with its exact sizes unless others may follow it

_resumers: dict[tuple[object, ...], Callable[[Sequence[Tensor]], Any]] = {}


def clear() -> None:
    _entries.clear()
    _resumers.clear()


def execute(arguments: Any, in_full: _InFull, accesses: Accesses = _NO_WRITES, trains: bool = False) -> Any:
    """Return the outputs of `in_full(arguments, plain)`, which gives them and then a `Repeat` or None.

    `arguments` is a dict or a sequence. Only a call whose first argument is on a GPU is repeated. `plain` is true if
    the call is known not to need the dispatcher, and its tensors to have memory. If it `trains`, it may give a
    `Checked` instead.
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
    if (min(addresses) < _LOW_ADDRESS and _lack_memory(tensors)) or (len(tensors) > 3 and checks_wanted(first)):
        return in_full(arguments, False)[:-1]

    autocast = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")  # "cuda" is the default
    key, (rows, batch, _) = (key, in_full, forced_backend(), recording, autocast), sizes
    if entry := _fitting(key, addresses, rows) or (rows and _fitting((key, sizes), addresses, rows)):
        _, makers, _, _, pick, launch, resized, _ = entry
        outputs = []
        for make in makers:
            outputs.append(output := make and make(first))
            addresses.append(0 if output is None else output.data_ptr())
        resized(pick(addresses), rows, batch) if resized else launch(pick(addresses))
        return tuple(outputs)
    if trains and (resume := _resumers.get(key)) and (outputs := resume(tensors)):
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


def _fitting(key: tuple[object, ...], addresses: list[int], rows: int) -> _Entry | None:
    """Return the key's entry, if the tensors lie as it needs. Plain loops take half the time of `all`."""
    if (entry := _entries.get(key)) is None:
        return None
    first_rows, _, tied, apart, _, _, _, holds = entry
    if holds and not holds():
        return None
    for one, other, distance in tied:
        if addresses[other] - addresses[one] != distance:
            return None
    for one, other, distance, low, high, lower, higher in apart:
        found, more = addresses[other] - addresses[one], rows - first_rows
        if low - more * lower < found < high + more * higher and (found != distance or more * (lower + higher)):
            return None
    return entry


def for_op(
    record: Any,
    run: Callable[[Any], Sequence[Any]],
    accesses: Accesses = _NO_WRITES,
    dispatch: Callable[[Sequence[Any]], Sequence[Any] | None] | None = None,
) -> Run:
    """Make the body of an op, which takes a flattened `record` that was checked. Later values join the signature.

    With `dispatch` it stands before the op instead, which that calls where the dispatcher is needed.
    """
    names = list(leaves(record))
    keys = next((name for name in names if name.endswith("kv.k") or name in ("k", "forward.k")), None)
    shared = (keys, f"{keys[:-1]}v") if keys and f"{keys[:-1]}v" in names else ()
    by_index = Accesses(*(tuple(map(names.index, each)) for each in (accesses.written, accesses.read, shared)))

    def in_full(values: Sequence[Any], plain: bool) -> Sequence[Any]:
        if not plain:
            if dispatch and (outputs := dispatch(values)):
                return *outputs, None
            check_all_allocated(dict(zip(names, values, strict=False)))
        return run(unflatten(record, iter(values)))

    return lambda values: execute(values, in_full, by_index)


def through_view(repeat: Repeat | None, view: Tensor | None, argument: Tensor) -> Repeat | None:
    """Return `repeat`, with the caller's `argument` in place of a view of it that starts at the same address."""
    if repeat is None or view is None:
        return repeat
    return repeat._replace(tensors=[argument if tensor is view else tensor for tensor in repeat.tensors])


def _remember(
    arguments: Any, accesses: Accesses, signature: Signature, outputs: Sequence[Tensor | None], repeat: Repeat
) -> None:
    key, sizes, inputs, addresses = signature
    places: dict[int, int] = {}
    firsts = [places.setdefault(id(tensor), place) for place, tensor in enumerate((*inputs, *outputs))]
    if None in (launched := [places.get(id(tensor)) for tensor in repeat.tensors]):  # a copy, or a cast
        return
    written = stored_parts([arguments[name] for name in accesses.written])
    read = stored_parts(_unpaired([arguments[name] for name in accesses.read])) if written else []

    # The launches cannot tell apart arguments that were one tensor.
    tied = [(first, place, 0) for place, first in enumerate(firsts[: len(inputs)]) if first != place]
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
        (one, other, addresses[other] - addresses[one], -other_bytes, one_bytes, other_row_bytes, one_row_bytes)
        for index, (one, one_bytes, one_row_bytes) in enumerate(spans[: len(written)])
        for other, other_bytes, other_row_bytes in spans[index + 1 :]
    ]
    makers = [None if output is None else _maker(output, inputs[0], bool(resized)) for output in outputs]
    if len(_entries) >= _MOST_SIGNATURES:
        _entries.clear()
    _entries[(key, sizes) if rows and not resized else key] = _Entry(
        rows, makers, tied, apart, itemgetter(*launched), repeat.launch, resized, repeat.holds
    )


def _remember_checked(key: tuple[object, ...], inputs: Sequence[Tensor], checked: Checked) -> None:
    """Autograd follows the tensors themselves, so arguments that were one tensor must again be one."""
    places: dict[int, int] = {}
    firsts = [places.setdefault(id(tensor), place) for place, tensor in enumerate(inputs)]
    twins = [(first, place) for place, first in enumerate(firsts) if first != place]
    gaps = {index: places.get(id(value), -1) for index, value in enumerate(checked.values) if isinstance(value, Tensor)}
    if -1 in gaps.values():  # a view, or a cast
        return
    others, resume = [None if index in gaps else value for index, value in enumerate(checked.values)], checked.resume

    def with_tensors(tensors: Sequence[Tensor]) -> Any:
        for one, other in twins:
            if tensors[one] is not tensors[other]:
                return None
        values = others.copy()
        for index, place in gaps.items():
            values[index] = tensors[place]
        return resume(values)

    if len(_resumers) >= _MOST_SIGNATURES:
        _resumers.clear()
    _resumers[key] = with_tensors


def _unpaired(values: Iterable[Any]) -> list[Any]:
    return [part for value in values for part in (value if type(value) in (tuple, list) else (value,))]


def _maker(output: Tensor, first: Tensor, resizable: bool) -> Callable[[Tensor], Tensor]:
    """Return the quickest way to allocate a tensor like `output`, which is contiguous or a transposed LSE."""
    shape, dtype = output.shape, output.dtype
    if not output.is_contiguous():
        heads = shape[0]
        return lambda first: first.new_empty_strided((heads, first.shape[0]), (1, heads), dtype=dtype)
    if (shape, output.stride(), dtype) == (first.shape, first.stride(), first.dtype):
        return torch.empty_like
    if not resizable:
        return methodcaller("new_empty", *(shape or ((),)), dtype=dtype)
    # A packed LSE is the only output with two dimensions, and the only one whose rows do not come first.
    before, after = shape[: len(shape) == 2], shape[1 + (len(shape) == 2) :]
    return lambda first: first.new_empty(*before, first.shape[0], *after, dtype=dtype)
