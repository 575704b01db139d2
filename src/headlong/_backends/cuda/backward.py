"""The gradients of dense and packed attention."""

from headlong._backends.cuda import arguments, registry
from headlong._backends.cuda.jit.program import Program
from headlong._backends.cuda.sm90 import backward
from headlong._core.calls import BackwardCall, Gradients, Plan, Repeat


def decline(call: BackwardCall) -> str | None:
    work_tiles = backward.kv_tiles(call.forward) * call.forward.q.shape[-2]  # each query head with each KV tile
    return arguments.decline(registry.BACKWARD, call.forward, {"work tiles": work_tiles})


def plan(call: BackwardCall) -> Plan:
    q, k, v = call.forward.q, call.forward.k, call.forward.v
    return backward.plan(call.forward)._replace(copies=arguments.copies(q=q, k=k, v=v, out=call.out, dout=call.dout))


def run(call: BackwardCall, gradients: Gradients) -> Repeat:
    program = Program(call.device)
    backward.add(program, call, gradients)
    return program.run()
