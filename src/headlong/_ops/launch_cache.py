"""Repeats an eager call whose signature has been seen before, without checking, choosing or planning it again.

A signature is everything about the arguments but the tensors' addresses, of which only the alignment counts. The checks
and the back end's choices depend on nothing else, but for whether a written tensor overlaps another, which each repeat
tests. Each layer of a model repeats the signature of the first. Its sizes, which are its shapes and integers, are
kept apart from its form, since a call against a cache may follow one of other sizes: see `resizing`.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from headlong._backends.selection import forced_backend, observers
from headlong._core.calls import Repeat
from headlong._core.checks import PLAIN_TYPES, check_all_allocated
from headlong._core.records import QKNorm, Quantized, Rope, data_of, stored_parts
from headlong._core.spec import Arguments, leaves, unflatten
from headlong._core.torch_compat import is_watched
from headlong._ops.library import SIMPLE_TYPES, Run
from headlong._ops.overlap import extent, overlap
from headlong._ops.resizing import BY_TOKEN, SizePlaces, is_resizable
from headlong._ops.values import checks_wanted

_Kept = TypeVar("_Kept")

_MOST_SIGNATURES = 512
_RECORDS = frozenset((Quantized, QKNorm, Rope))
_LOW_ADDRESS = 2**40  # a tensor with no memory gives its offset in the storage as its address, which is below this


class Accesses(NamedTuple):
    """The keys of the arguments that a call writes, and of those that it reads and that may lie in the same memory."""

    written: tuple[Any, ...] = ()
    read: tuple[Any, ...] = ()


_NO_WRITES = Accesses()


class _Entry(NamedTuple):
    makers: Sequence[Callable[[Tensor], Tensor] | None]  # of each output, from the first argument
    # Pairs of arguments, and the distance from the first's address to the second's in the call that was checked.
    tied: tuple[tuple[int, int, int], ...]  # those that must keep that distance
    apart: Sequence[tuple[int, int, int | None, int, int]]  # those that need not, outside the open interval after it
    pick: Callable[[list[int]], Any]  # from the addresses of the arguments and outputs to those of the launches
    launch: Callable[[tuple[int, ...]], None]


class _Form:
    """Stands for one, after the sizes in a key."""

    places: SizePlaces | None = None
    resized: tuple[tuple[object, ...], _Entry | None] = (), None  # the last, which the other layers of a step repeat


_forms: dict[tuple[object, ...], _Form] = {}
_entries: dict[tuple[object, ...], _Entry] = {}
_resizers: dict[tuple[object, ...], Callable[[int, int], _Entry]] = {}  # by what `SizePlaces.split` gives


def clear() -> None:
    for cache in (_forms, _entries, _resizers):
        cache.clear()


def execute(arguments: Any, in_full: Callable[[Any, bool], Sequence[Any]], accesses: Accesses = _NO_WRITES) -> Any:
    """Return the outputs of `in_full(arguments, plain)`, which gives them and then a `Repeat` or None.

    `arguments` is a dict or a sequence. Only a call whose first argument is on a GPU is repeated. `plain` is true if
    the call is known not to need the dispatcher, and its tensors to have memory.
    """
    if is_watched() or observers:
        return in_full(arguments, False)[:-1]
    values, recording = arguments.values() if type(arguments) is dict else arguments, torch.is_grad_enabled()
    if type(first := next(iter(values))) not in PLAIN_TYPES:
        first = first[0] if type(first) in (list, tuple) and first else data_of(first)
    if type(first) not in PLAIN_TYPES or not first.is_cuda or (recording and first.requires_grad):
        return in_full(arguments, False)[:-1]

    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    parts: list[object] = [in_full, forced_backend(), recording, autocast]
    sizes: list[object] = []
    tensors: list[Tensor] = []
    addresses: list[int] = []
    if not _survey(values, parts, sizes, tensors, addresses) or (len(tensors) > 3 and checks_wanted(first)):
        return in_full(arguments, False)[:-1]

    form = _forms.get(tuple(parts)) or _Form()
    key = *sizes, form
    if (entry := _entries.get(key) or _resized(form, key)) is not None:
        makers, tied, apart, pick, launch = entry
        if not (tied or apart) or _placed_alike(addresses, tied, apart):
            outputs = []
            for make in makers:
                output = None if make is None else make(first)
                outputs.append(output)
                addresses.append(0 if output is None else output.data_ptr())
            launch(pick(addresses))
            return tuple(outputs)

    plain = not [tensor for tensor in tensors if tensor.is_neg() or (recording and tensor.requires_grad)]
    *outputs, repeat = in_full(arguments, plain)
    if repeat is not None:
        written = stored_parts([arguments[name] for name in accesses.written])
        read = stored_parts([arguments[name] for name in accesses.read]) if written else []
        entry = _remember(key, tensors, addresses, outputs, repeat, written, read)
        _keep(_forms, tuple(parts), form)
        if entry is not None and repeat.resized is not None and type(arguments) is dict and is_resizable(arguments):
            _remember_resizer(form, key, entry, arguments, tensors, outputs, repeat.resized)
    return tuple(outputs)


def _placed_alike(addresses: list[int], tied: Sequence[tuple[int, ...]], apart: Sequence[tuple[Any, ...]]) -> bool:
    """Plain loops, which take half the time of `all`."""
    for one, other, distance in tied:
        if addresses[other] - addresses[one] != distance:
            return False
    for one, other, distance, low, high in apart:
        if low < addresses[other] - addresses[one] < high and addresses[other] - addresses[one] != distance:
            return False
    return True


def for_op(record: Any, run: Callable[[Any], Sequence[Any]], accesses: Accesses = _NO_WRITES) -> Run:
    """Make the body of an op, which takes a flattened `record` that was checked. Later values join the signature."""
    names = list(leaves(record))
    by_index = Accesses(*(tuple(map(names.index, each)) for each in accesses))

    def in_full(values: Sequence[Any], plain: bool) -> Sequence[Any]:
        if not plain:
            check_all_allocated(dict(zip(names, values, strict=False)))
        return run(unflatten(record, iter(values)))

    return lambda values: execute(values, in_full, by_index)


def through_view(repeat: Repeat | None, view: Tensor | None, argument: Tensor) -> Repeat | None:
    """Return `repeat`, with the caller's `argument` in place of a view of it that starts at the same address."""
    if repeat is None or view is None:
        return repeat
    return repeat._replace(tensors=[argument if tensor is view else tensor for tensor in repeat.tensors])


def _survey(values: Any, form: list[object], sizes: list[object], tensors: list[Tensor], addresses: list[int]) -> bool:
    """Add to the four lists. False for a value that is not understood here."""
    for value in values:
        if value is None:
            form.append(None)
        elif (kind := type(value)) in PLAIN_TYPES:
            try:
                address, shape, strides = value.data_ptr(), value.shape, value.stride()
            except RuntimeError:  # sparse or nested
                return False
            if address < _LOW_ADDRESS and address == value.storage_offset() * value.itemsize and value.numel():
                return False
            form += strides, value.dtype, value.device, value.requires_grad, value.is_neg(), address % 16
            sizes.append(shape)
            tensors.append(value)
            addresses.append(address)
        elif kind is int:
            form.append(int)
            sizes.append(value)
        elif kind in SIMPLE_TYPES:
            form += kind, value  # since 1.0 and True are equal
        elif kind is tuple or kind is list or kind in _RECORDS:
            parts = vars(value).values() if kind in _RECORDS else value
            form += kind, len(parts)
            if not _survey(parts, form, sizes, tensors, addresses):
                return False
        else:
            return False
    return True


def _remember(
    key: tuple[object, ...],
    inputs: Sequence[Tensor],
    addresses: Sequence[int],
    outputs: Sequence[Tensor | None],
    repeat: Repeat,
    written: Sequence[Tensor],
    read: Sequence[Tensor],
) -> _Entry | None:
    places: dict[int, int] = {}
    firsts = [places.setdefault(id(tensor), place) for place, tensor in enumerate((*inputs, *outputs))]
    if None in (launched := [places.get(id(tensor)) for tensor in repeat.tensors]):  # a copy, or a cast
        return None

    # The launches cannot tell apart arguments that were one tensor.
    tied = [(first, place, 0) for place, first in enumerate(firsts[: len(inputs)]) if first != place]
    # Caches may overlap only since the tokens and scales do too.
    if len(written) > 1 and any(overlap(*both) for both in combinations(written, 2)):
        pairs = [(places[id(one)], places[id(other)]) for one, other in combinations(inputs, 2) if overlap(one, other)]
        tied += [(one, other, addresses[other] - addresses[one]) for one, other in pairs]
    spans = [(places[id(tensor)], extent(tensor)) for tensor in (*written, *read)]
    apart = [
        (one, other, addresses[other] - addresses[one], -other_bytes, one_bytes)
        for index, (one, one_bytes) in enumerate(spans[: len(written)])
        for other, other_bytes in spans[index + 1 :]
    ]
    makers = tuple([None if output is None else _maker(output, inputs[0]) for output in outputs])
    return _keep(_entries, key, _Entry(makers, tuple(tied), tuple(apart), itemgetter(*launched), repeat.launch))


def _keep(cache: dict[tuple[object, ...], _Kept], key: tuple[object, ...], value: _Kept) -> _Kept:
    if len(cache) >= _MOST_SIGNATURES:
        cache.clear()
    cache[key] = value
    return value


def _resized(form: _Form, key: tuple[object, ...]) -> _Entry | None:
    last_key, entry = form.resized
    if key == last_key:
        return entry
    if form.places is None or (found := form.places.split(key)) is None or (resize := _resizers.get(found[0])) is None:
        return None
    form.resized = key, (entry := resize(found[1], found[2]))
    return entry


def _remember_resizer(
    form: _Form,
    key: tuple[object, ...],
    entry: _Entry,
    arguments: Arguments,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor | None],
    resized: Callable[[int, int], Callable[[tuple[int, ...]], None]],
) -> None:
    places, row_bytes = {}, [0] * len(inputs)  # what each row adds to the extent of an input
    sizes, tensors = list[object](), list[Tensor]()
    for name, value in arguments.items():
        if value is not None:
            places[name] = len(sizes)
        if name in BY_TOKEN and value is not None:
            row_bytes[len(tensors)] = value.stride(0) * value.itemsize
        _survey((value,), [], sizes, tensors, [])
    form.places = form.places or SizePlaces(places, len(key))
    if entry.tied or (found := form.places.split(key)) is None:
        return
    general, known_rows, _ = found
    fixed = [pair for pair in entry.apart if not row_bytes[pair[0]] and not row_bytes[pair[1]]]
    growing = [pair for pair in entry.apart if pair not in fixed]
    # A packed LSE is the only output with two dimensions, and the only one whose rows do not come first.
    shaped = [
        (index, x.shape[: x.dim() == 2], x.shape[1 + (x.dim() == 2) :], x.dtype)
        for index, x in enumerate(outputs)
        if x is not None and entry.makers[index] is not torch.empty_like
    ]

    def resize(rows: int, batch: int) -> _Entry:
        more, makers, apart = rows - known_rows, list(entry.makers), fixed.copy()
        for index, before, after, dtype in shaped:
            makers[index] = methodcaller("new_empty", *before, rows, *after, dtype=dtype)
        for one, other, _, low, high in growing:
            apart.append((one, other, None, low - more * row_bytes[other], high + more * row_bytes[one]))
        return _Entry(makers, (), apart, entry.pick, resized(rows, batch))

    _keep(_resizers, general, resize)


def _maker(output: Tensor, first: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the quickest way to allocate a tensor like `output`, which is contiguous."""
    if (output.shape, output.stride(), output.dtype) == (first.shape, first.stride(), first.dtype):
        return torch.empty_like
    return methodcaller("new_empty", *(output.shape or ((),)), dtype=output.dtype)
