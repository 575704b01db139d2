"""Moving tensors between the ranks of a group.

NCCL sets the rules. It ignores tags and runs a group's transfers in turn on one stream, so all ranks post theirs in one
order. It copies memory and knows nothing of strides. A transfer starts after the work already queued on the current
stream, and waiting for it holds up that stream but not the host. Gloo moves only the host's memory.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from headlong._core import checks, torch_compat

# For each group, the types of device that it has sent from. Each has a library, and so connections, of its own.
_connected: weakref.WeakKeyDictionary[dist.ProcessGroup, set[str]] = weakref.WeakKeyDictionary()


def check_local(name: str, value: object) -> None:
    """A DTensor would fail in the middle of a transfer, and leave the group unusable."""
    if isinstance(value, DTensor):
        raise TypeError(f"{name} is a DTensor; it must be an ordinary tensor, such as to_local() gives")


def may_be_saved() -> bool:
    """Return whether a dispatch mode, such as selective checkpointing's, may keep the output of an op."""
    return torch_compat.dispatch_modes() > 0


def never_saved() -> AbstractContextManager[Any]:
    """Hide a transfer from selective checkpointing, which would replay its saved handle: a second wait on it hangs."""
    return torch_compat.modes_disabled() if may_be_saved() else nullcontext()


class Transfer(NamedTuple):
    """A transfer in flight."""

    works: Sequence[dist.Work]
    sent: Sequence[Tensor]  # held so that the allocator cannot hand their memory to a kernel
    received: Sequence[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor]:
        """Return what was received. Call it once: gloo would wait for another message."""
        for work in self.works:
            work.wait()
        return [tensor.to(self.device) for tensor in self.received]


class Peers:
    """A process group. Ranks here count within it."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError("torch.distributed has no process group; call init_process_group first, on every rank")
        if group == dist.GroupMember.NON_GROUP_MEMBER:  # type: ignore[comparison-overlap]
            raise ValueError(f"group does not hold this process, rank {dist.get_rank()}; only its members may call")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise checks.wrong_type("group", group, "a process group, such as a device mesh's get_group(), or None")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        # Such as {"cpu": "gloo", "cuda": "nccl"}.
        self.libraries = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def check_device(self, name: str, tensor: Tensor) -> None:
        if tensor.device.type not in self.libraries:
            raise ValueError(f"{name} is on {tensor.device}; the group moves tensors on {' or '.join(self.libraries)}")

    def waits_for(self, device: torch.device) -> bool:
        """Say whether a checked call makes the host wait for `device`: to read the check's result, or to send."""
        return "cpu" not in self.libraries or self.libraries[device.type] == "gloo"

    def _transfer_device(self, device: torch.device) -> torch.device:
        """Return where a tensor of `device` must be to travel."""
        return torch.device("cpu") if self.libraries[device.type] == "gloo" else device

    def _outgoing(self, tensor: Tensor) -> Tensor:
        """Return the tensor with its values in contiguous memory, where it can travel."""
        if torch_compat.is_zero_tensor(tensor):  # such as the gradient of `sgn`, which has no memory
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return tensor.resolve_conj().resolve_neg().contiguous().to(self._transfer_device(tensor.device))

    def exchange(
        self,
        outgoing: Sequence[Tensor],
        receiver: int,
        shapes: Sequence[Sequence[int]],
        sender: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Transfer:
        """Start to send `outgoing`, and to receive tensors of `shapes`. Every rank calls, though any may be empty."""
        via = self._transfer_device(device)
        if via.type not in _connected.setdefault(self.group, set()):
            # NCCL's first operation on a group must involve every rank, which this exchange may not.
            with never_saved():
                dist.all_reduce(torch.zeros(1, dtype=torch.int32, device=via), group=self.group)
            _connected[self.group].add(via.type)
        sent = [self._outgoing(tensor) for tensor in outgoing]
        received = [torch.empty(shape, dtype=dtype, device=via) for shape in shapes]
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
            for operation, tensors, peer in ((dist.irecv, received, sender), (dist.isend, sent, receiver))
            for tensor in tensors
            if tensor.numel()
        ]
        # In one batch, or each rank's receive would wait for a send that is queued behind another receive.
        # NCCL takes a batch to be on the current device.
        with never_saved(), torch.cuda.device(via) if via.type == "cuda" else nullcontext():
            return Transfer(dist.batch_isend_irecv(operations) if operations else [], sent, received, device)

    def all_to_all(self, parts: Tensor) -> Transfer:
        """Start to send `parts[r]` to each rank `r`. Row `r` of what arrives comes from rank `r`."""
        sent = self._outgoing(parts)
        received = torch.empty(sent.shape, dtype=sent.dtype, device=sent.device)
        works: list[Any] = []
        if sent.numel():
            with never_saved():
                works.append(dist.all_to_all_single(_bytes(received), _bytes(sent), group=self.group, async_op=True))
        return Transfer(works, [sent], [received], parts.device)

    def largest(self, tensor: Tensor) -> Tensor:
        """Return each element's maximum over the ranks."""
        with never_saved():
            result = tensor.to(self._transfer_device(tensor.device), copy=True)
            dist.all_reduce(result, dist.ReduceOp.MAX, group=self.group)
        return result.to(tensor.device)

    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]:
        with never_saved():  # also for `received`, since a checkpoint refuses a saved tensor that has been written
            sent = self._outgoing(tensor)
            received = sent.new_empty((self.size, *sent.shape))
            if sent.numel():
                dist.all_gather([_bytes(row) for row in received], _bytes(sent), group=self.group)
        return received.to(tensor.device).unbind()


def _bytes(tensor: Tensor) -> Tensor:
    """View a contiguous tensor as bytes, since no library knows every dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
