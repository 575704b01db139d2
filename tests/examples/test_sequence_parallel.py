"""examples/sequence_parallel.py, started by torchrun on the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


def test_two_processes_agree_with_one():
    command = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node=2"]
    search_path = os.pathsep.join([str(ROOT / "src"), *sys.path])
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": search_path}
    script = ROOT / "examples" / "sequence_parallel.py"
    done = subprocess.run([*command, script], env=os.environ | settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^(\w+) on 2 ranks .* error (\S+) in the output and (\S+) in", done.stdout, re.M)
    assert [name for name, *_ in rows] == ["ring_attention", "ulysses_attention"]
    assert all(float(error) < 1e-5 for _, *errors in rows for error in errors)
