"""Run as a process of its own: times the first `attention` call, and prints the answer as JSON.

It imports nothing that the call might need, so that the call pays for its own imports.
"""

import json
import sys
import time

import torch

import headlong
from headlong._bench.problems import Problem


def main() -> None:
    backend, device_name, dtype_name, (lengths, *fields) = json.loads(sys.argv[1])
    problem, device = Problem(tuple(lengths), *fields), torch.device(device_name)
    inputs = problem.draw(device, getattr(torch, dtype_name))  # also makes the CUDA context
    synchronize = getattr(torch, device.type).synchronize

    synchronize()
    start = time.perf_counter()
    with headlong.use_backend(backend):
        out = headlong.attention(inputs.q, inputs.k, inputs.v, causal=problem.causal, window=problem.window)
    synchronize()
    seconds = time.perf_counter() - start

    from headlong._bench.reference import Reference, WrongOutput

    try:
        print(json.dumps({"seconds": seconds, "error": Reference(problem, inputs).check(out)}))
    except WrongOutput as error:
        print(json.dumps({"wrong": str(error)}))


if __name__ == "__main__":
    main()
