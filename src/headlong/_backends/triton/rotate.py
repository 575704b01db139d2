"""QK-norm and RoPE: from a call to a launch of `kernels.rotation.forward`."""

from torch import Tensor

from headlong._backends.triton import devices, launch, rotations
from headlong._backends.triton.arguments import row_view
from headlong._backends.triton.kernels.rotation.forward import rotate_heads
from headlong._core.calls import Plan, RotateCall


def decline(call: RotateCall) -> str | None:
    return devices.decline_attention(call.q, call.k)


def plan(call: RotateCall) -> Plan:
    return rotations.describe(call.q, call.k, call.rotation, []).plan("rotate_heads")


def run(call: RotateCall, q_out: Tensor, k_out: Tensor) -> None:
    launch.start(prepare(call, q_out, k_out), call.device)


def prepare(call: RotateCall, q_out: Tensor, k_out: Tensor) -> launch.Launch:
    q, k, tables, outs, tile = rotations.describe(call.q, call.k, call.rotation, [row_view(q_out), row_view(k_out)])
    return launch.Launch(rotate_heads, q.tiles + k.tiles, (q, k, *outs, tables), (tile,), rotations.WARPS, stages=1)
