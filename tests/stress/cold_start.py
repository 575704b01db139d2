"""One process of `test_cold_start`: `python -m tests.stress.cold_start TARGET NUMBER`.

It prints "ready", and after a line of input its threads make their first calls all at once.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch

import headlong
from tests.stress.families import FAMILIES
from tests.targets import Target

THREADS = 4
CALLS = [FAMILIES[family][1][0] for family in ("backward", "step", "quantize", "scatter")]


def main(target, number):
    start = threading.Barrier(THREADS)

    def work(thread):
        # Two threads share the default stream. Pairs begin with the same call, and so race for the same kernels.
        start.wait()
        stream = torch.cuda.stream(torch.cuda.Stream()) if target.device == "cuda" and thread >= 2 else nullcontext()
        first = thread % 2 + number // 2
        with headlong.use_backend(target.name), stream:
            for turn in range(first, first + len(CALLS) * (3 if target.device == "cuda" else 1)):
                CALLS[turn % len(CALLS)].check(target)

    torch.set_num_threads(1)
    print("ready", flush=True)
    input()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))
    print("right")


if __name__ == "__main__":
    main(Target.named(sys.argv[1]), int(sys.argv[2]))
