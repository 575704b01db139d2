"""Private PyTorch is used in one module, and the loss of it costs features and not the package."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import headlong
from headlong._core import torch_compat

ROOT = Path(headlong.__file__).parent
NAMES = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]*)"', Path(torch_compat.__file__).read_text(encoding="utf-8"))))

# PyTorch needs these names itself, so they are hidden where Headlong looks them up.
PROGRAM = """
import pkgutil, pytest, torch

def resolve_name(name, original=pkgutil.resolve_name):
    return original(name) if "._" not in name and ":_" not in name else original("torch:gone")

pkgutil.resolve_name = resolve_name
import headlong
import headlong.distributed, headlong.integrations.sdpa, headlong.integrations.flash_attn
from torch.nn.functional import scaled_dot_product_attention

q = torch.randn(1, 5, 2, 8, requires_grad=True)
with headlong.use_backend("torch"):
    out = headlong.attention(q, q, q, causal=True)
right = scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)
torch.testing.assert_close(*((each, torch.autograd.grad(each.sin().sum(), q)) for each in (out, right)))

x = q.detach()
k_cache, v_cache = torch.zeros_like(x), torch.zeros_like(x)
out = headlong.attention_step(x, x, x, k_cache, v_cache, torch.tensor([5]))
torch.testing.assert_close((out, k_cache), (right, x))

store = torch.compile(headlong.store_kv, backend="eager", fullgraph=True)
with pytest.raises(Exception, match="a write to a cache under a compiler .*needs torch._"):
    store(x, x, k_cache, v_cache, torch.arange(5)[None])
"""


def test_no_other_module_uses_private_pytorch():
    private = re.compile(
        r"(?<!\.)\btorch(?!\.ops)(\.\w+)*\._[A-Za-z]|from torch\S* import (.*, )?_|forward_ad\._|\._is_zerotensor"
    )
    users = {path.name for path in ROOT.rglob("*.py") if private.search(path.read_text(encoding="utf-8"))}
    assert users == {"torch_compat.py"}


def test_this_pytorch_has_every_name():
    assert len(NAMES) > 20
    missing = {name for name in NAMES if torch_compat.find(name) is None}
    assert missing <= {"torch._C:_cuda_getCurrentRawStream", "torch._C:_cuda_getDevice"}  # only in a CUDA build


def test_no_name_counts_on_an_earlier_import():
    """A submodule is an attribute of its package only once something has imported it."""
    assert not [name for name in NAMES if inspect.ismodule(torch_compat.find(name)) and not name.endswith(":")]


def test_eager_attention_needs_none_of_them():
    environment = os.environ | {"PYTHONPATH": str(ROOT.parent)}
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
