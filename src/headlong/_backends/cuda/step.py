"""Norm, RoPE, store and attention: all in the decode kernel, or for many tokens after `kernels/admit.cu`."""

import struct

import torch
from torch import Tensor

from headlong._backends.cuda import alignment, paged
from headlong._backends.cuda.launchers import decode, rotation
from headlong._backends.cuda.launchers.problem import PROBLEM, Problem
from headlong._backends.cuda.runtime.arguments import HEADS, heads
from headlong._backends.cuda.runtime.program import Program
from headlong._backends.cuda.runtime.source import Source
from headlong._core.calls import Plan, Repeat, StepCall

_ARGUMENTS = struct.Struct(f"{PROBLEM} {rotation.NEW_TOKENS} {HEADS} PP 2i")


def source(input_format: torch.dtype, cache_format: torch.dtype, packed: bool, variant: rotation.Variant) -> Source:
    formats = {"input_format": input_format, "cache_format": cache_format}
    return rotation.source("admit", variant, **formats, packed=packed, argument_bytes=_ARGUMENTS.size)


def decline(call: StepCall) -> str | None:
    return paged.decline(call.attention, step=True) or rotation.unsuitable(call.rotation, call.attention.q, call.k)


def plan(call: StepCall) -> Plan:
    kernel, tiles, copies = paged.plan(call.attention, step=True)
    copies += alignment.copies(k=call.k, v=call.v, **rotation.tables(call.rotation))
    if paged.choose_kernels(call.attention).forward:
        return Plan(f"headlong_admit (norm, RoPE and store), then {kernel}", tiles, copies)
    return Plan(f"{kernel}, with norm, RoPE and store in the same launch", tiles, copies)


def run(call: StepCall, out: Tensor, lse: Tensor | None) -> Repeat:
    program, problem = Program(call.device), Problem.of(call.attention, out, lse)
    shape, prefills = paged.choose_kernels(call.attention, step=True)
    if shape is not None and not prefills:
        decode.add(program, problem, shape, alone=True, step=call)
    else:
        q, lengths = problem.q.new_empty(problem.q.shape), out.new_empty(call.attention.batch, dtype=torch.int32)
        _add_admission(program, problem, call, q, lengths)
        paged.add(program, call.attention._replace(q=q).with_sequences(key_end=lengths), out, lse)
    return program.run()


def _add_admission(program: Program, problem: Problem, call: StepCall, q_out: Tensor, lengths: Tensor) -> None:
    q, variant = problem.q, rotation.Variant.of(call.rotation, q_out.shape[-1])
    tokens, jobs = q.shape[:-2].numel(), -(-q.shape[-2] // rotation.HEADS_AT_ONCE) + 2 * call.k.shape[-2]
    token_blocks, sequence_blocks = variant.blocks(tokens * jobs), -(-32 * len(lengths) // rotation.THREADS)
    fields = (*problem.fields(0), *rotation.new_token_fields(call), *heads(q), q_out, lengths, tokens, token_blocks)
    kernel = source(q.dtype, problem.k.dtype, call.attention.packed, variant)
    program.add(kernel, (token_blocks + sequence_blocks, 1), _ARGUMENTS, fields)
