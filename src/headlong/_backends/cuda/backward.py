"""The gradients of dense and packed attention."""

from headlong._backends.cuda import alignment, forward
from headlong._backends.cuda.launchers import backward
from headlong._backends.cuda.launchers.prepare import MAX_TICKETS
from headlong._backends.cuda.runtime.program import Program
from headlong._core.calls import BackwardCall, Gradients, Plan, Repeat


def decline(call: BackwardCall) -> str | None:
    if (reason := forward.decline(call.forward)) is not None:
        return reason
    if backward.key_tiles(call.forward) * call.forward.q.shape[-2] > MAX_TICKETS:
        return f"it serves at most {MAX_TICKETS} pairs of a query head and a tile of keys"
    return None


def plan(call: BackwardCall) -> Plan:
    q, k, v = call.forward.q, call.forward.k, call.forward.v
    return backward.plan(call.forward)._replace(copies=alignment.copies(q=q, k=k, v=v, out=call.out, dout=call.dout))


def run(call: BackwardCall, gradients: Gradients) -> Repeat:
    program = Program(call.device)
    backward.add(program, call, gradients)
    return program.run()
