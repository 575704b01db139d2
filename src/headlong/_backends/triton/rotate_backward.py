"""The gradients of QK-norm and RoPE: from a call to a launch of `rotation_gradients`."""

import torch
from torch import Tensor

from headlong._backends.triton import devices, launch, rotate
from headlong._backends.triton.arguments import View, row_view
from headlong._backends.triton.kernels.rotation import Gradients, Heads, rotation_gradients
from headlong._core.calls import Plan, RotateBackwardCall

_PROGRAMS_PER_SM = 8  # for each of q and k, under a norm; about as many as an SM holds at once


def decline(call: RotateBackwardCall) -> str | None:
    return rotate.decline(call.forward)


def plan(call: RotateBackwardCall) -> Plan:
    kernel, tiles, _ = _describe(call).plan("rotation_gradients")
    kernel += "" if call.forward.rotation.q_weight is None else ", then a sum for each weight"
    copied = (name for name, gradient in (("dq", call.dq), ("dk", call.dk)) if gradient.stride(-1) != 1)
    return Plan(kernel, tiles, tuple(f"{name}, whose rows are not contiguous" for name in copied))


def run(call: RotateBackwardCall, dq: Tensor, dk: Tensor, dq_weight: Tensor | None, dk_weight: Tensor | None) -> None:
    # A gradient such as that of a sum would compile a kernel of its own, which adds up a row in another order.
    of_q, of_k = (gradient if gradient.stride(-1) == 1 else gradient.contiguous() for gradient in (call.dq, call.dk))
    step, partials = prepare(call._replace(dq=of_q, dk=of_k), dq, dk, devices.describe(call.device))
    launch.start(step, call.device)
    for gradient, own in zip((dq_weight, dk_weight), partials, strict=True):
        if gradient is not None:
            gradient.copy_(own.sum(0))


def prepare(
    call: RotateBackwardCall, dq: Tensor, dk: Tensor, device: devices.Device
) -> tuple[launch.Launch, tuple[Tensor, Tensor]]:
    """Return the launch, and under a norm where its programs leave their partial sums of the weights' gradients."""
    q, k, tables, views, tile = _describe(call, dq, dk)

    def gradients(heads: Heads, of_result: View, of_source: View) -> Gradients:
        if heads.weight is None:
            return Gradients(of_result, of_source, None, heads.tiles)
        programs = min(heads.tiles, _PROGRAMS_PER_SM * device.sms)
        return Gradients(of_result, of_source, dq.new_empty(programs, dq.shape[-1], dtype=torch.float32), programs)

    of_q, of_k = gradients(q, *views[0::2]), gradients(k, *views[1::2])
    programs, arguments = of_q.programs + of_k.programs, (q, k, of_q, of_k, tables)
    step = launch.Launch(rotation_gradients, programs, arguments, (tile,), rotate.WARPS, stages=1)
    return step, (of_q.partials, of_k.partials)


def _describe(call: RotateBackwardCall, *outputs: Tensor) -> rotate.RotationArguments:
    q, k, rotation, _ = call.forward
    return rotate.describe(q, k, rotation, [row_view(tensor) for tensor in (call.dq, call.dk, *outputs)])
