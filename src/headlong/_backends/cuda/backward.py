"""The gradients of dense and packed attention."""

import torch

from headlong._backends.cuda import arguments, elementwise, registry
from headlong._backends.cuda.jit.program import Program
from headlong._backends.cuda.sm90 import backward, backward_wide, short
from headlong._backends.cuda.sm90.wide import is_wide
from headlong._core.calls import BackwardCall, Gradients, Plan, Repeat


def decline(call: BackwardCall) -> str | None:
    if is_wide(call.forward):
        return arguments.decline(registry.BACKWARD_WIDE, call.forward)
    work_tiles = backward.kv_tiles(call.forward) * call.forward.q.shape[-2]  # each query head with each KV tile
    forward, bias = call.forward, call.forward.score.bias if call.wants_dbias else None
    # A bias that has an element for each score gets one term in each.
    shared = bias is not None and bias.numel() < forward.q.shape[:-1].numel() * forward.k.shape[1]
    if (call.wanted_captured or shared) and call.deterministic:
        return "it sums the gradient of a broadcast bias or a captured tensor in no fixed order"
    learned = sum(span.stop - span.start for span in forward.captured.spans(call.wanted_captured).values())
    return arguments.decline(registry.BACKWARD, forward, {"work tiles": work_tiles, "learned elements": learned})


def plan(call: BackwardCall) -> Plan:
    forward, is_short = call.forward, short.takes_backward(call.forward)
    out = {} if is_short and not short.reads_out(call) else {"out": call.out}
    copies = arguments.copies(q=forward.q, k=forward.k, v=forward.v, **out, dout=call.dout)
    chosen = short.plan_backward if is_short else backward_wide.plan if is_wide(forward) else backward.plan
    return chosen(forward)._replace(copies=copies + elementwise.copies(forward))


def run(call: BackwardCall, gradients: Gradients) -> Repeat | None:
    program, dbias, dcaptured = Program(call.device), gradients.dbias, gradients.dcaptured
    is_short = short.takes_backward(call.forward)
    add = short.add_backward if is_short else backward_wide.add if is_wide(call.forward) else backward.add
    if (dbias is None and dcaptured is None) or (is_short and short.stores_dbias(call)):
        add(program, call, gradients)
        return program.run()
    sums = dbias if dbias is None or dbias.dtype == torch.float32 else torch.empty_like(dbias, dtype=torch.float32)
    add(program, call, gradients._replace(dbias=sums))
    for each in (sums, dcaptured):
        if each is not None:
            each.zero_()
    program.run()
    if dbias is not None and sums is not dbias:
        dbias.copy_(sums)  # type: ignore[arg-type]
    return None
