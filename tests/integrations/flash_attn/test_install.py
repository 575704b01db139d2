"""`install()`, as `import`, `importlib` and transformers see it."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

import headlong
from headlong.integrations import flash_attn as fa2
from headlong.integrations import flash_attn_3 as fa3
from headlong.integrations._flash import aliases

BOTH = pytest.mark.parametrize(
    ("module", "package", "distribution"),
    [(fa2, "flash_attn", "flash-attn"), (fa3, "flash_attn_interface", "flash-attn-3")],
    ids=["2", "3"],
)


pytestmark = pytest.mark.usefixtures("aliases_undone")


@BOTH
def test_wins_over_a_package_on_the_path(module, package, distribution, tmp_path, monkeypatch):
    (tmp_path / f"{package}.py").write_text("raise ImportError('undefined symbol')")
    record = tmp_path / f"{distribution.replace('-', '_')}-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.metadata.version(distribution) == "1.0"
    finders = len(sys.meta_path)
    module.install()
    module.install()
    assert len(sys.meta_path) == finders + 1
    assert importlib.import_module(package).flash_attn_func is module.flash_attn_func
    assert importlib.util.find_spec(package) is not None
    for name in (distribution, distribution.replace("-", "_")):
        assert importlib.metadata.version(name) == module.__version__
    assert [found.version for found in importlib.metadata.distributions(path=[str(tmp_path)])] == ["1.0"]
    assert importlib.metadata.version("pytest") == pytest.__version__
    assert importlib.metadata.entry_points(group="console_scripts", name="pytest")


def test_version_3_is_a_package_too():
    fa3.install()
    import flash_attn_3.flash_attn_interface
    from flash_attn_3.flash_attn_interface import flash_attn_func

    assert (flash_attn_3.flash_attn_interface, flash_attn_func) == (fa3, fa3.flash_attn_func)
    assert importlib.util.find_spec("flash_attn_3") is not None  # how diffusers looks for it
    assert importlib.util.find_spec("flash_attn_3._C") is None


def test_submodules():
    fa2.install()
    import flash_attn.layers.rotary
    from flash_attn.bert_padding import pad_input
    from flash_attn.flash_attn_interface import flash_attn_func

    assert flash_attn.layers.rotary is fa2.layers.rotary
    assert (pad_input, flash_attn_func) == (fa2.bert_padding.pad_input, fa2.flash_attn_func)
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.ops\.triton\.cross_entropy"):
        importlib.import_module("flash_attn.ops.triton.cross_entropy")  # OpenRLHF and verl then use their own


@pytest.mark.parametrize("regular", [True, False], ids=["version 2", "version 4's namespace"])
def test_the_real_package_s_other_submodules_still_import(regular, tmp_path, monkeypatch):
    broken, uses = "raise ImportError('undefined symbol')", "from flash_attn import flash_attn_func"
    files = {"cute/__init__.py": uses, "ops/triton/layer_norm.py": uses, "layers/patch_embed.py": uses}
    files |= dict.fromkeys(["flash_attn_interface.py", "ops/triton/rotary.py"] + ["__init__.py"] * regular, broken)
    for name, text in files.items():
        (path := tmp_path / "flash_attn" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    fa2.install()
    from flash_attn import cute, flash_attn_interface
    from flash_attn.layers import patch_embed
    from flash_attn.ops.triton import layer_norm, rotary

    for module in (cute, flash_attn_interface, patch_embed, layer_norm):
        assert module.flash_attn_func is fa2.flash_attn_func
    assert rotary.apply_rotary is fa2.layers.rotary.apply_rotary


@BOTH
def test_refuses_once_the_real_one_is_imported(module, package, distribution):
    sys.modules[package] = real = types.ModuleType(package)
    with pytest.raises(RuntimeError, match=f"another {package} is already imported"):
        module.install()
    assert [found for name, found in sys.modules.items() if name.startswith("flash_attn")] == [real]
    assert aliases._finder not in sys.meta_path


PROGRAM = """
import torch
from headlong.integrations import flash_attn, flash_attn_3
flash_attn.install(), flash_attn_3.install()

import headlong, transformers

on_gpu = torch.cuda.is_available()
device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
if not on_gpu:  # transformers takes FlashAttention only where there is a GPU
    from transformers import modeling_flash_attention_utils as flash
    transformers.utils.import_utils.is_torch_cuda_available = lambda: True
    flash.is_flash_attn_2_available.cache_clear(), flash.is_flash_attn_3_available.cache_clear()

tokens, mask = torch.arange(12, device=device).view(2, 6), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6], device=device)

def logits(name):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=16, num_hidden_layers=1, sliding_window=3, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").to(device)
    if on_gpu:
        model.set_attn_implementation(name)
    else:
        model.config._attn_implementation = name
    assert model.config._attn_implementation == name
    return torch.cat([model(tokens, attention_mask=mask).logits[mask.bool()], model(tokens).logits.flatten(0, 1)])

assert transformers.utils.is_flash_attn_2_available() and transformers.utils.is_flash_attn_3_available()
with torch.no_grad(), headlong.record() as served:
    for name in ("flash_attention_2", "flash_attention_3"):
        torch.testing.assert_close(logits(name), logits("eager"), rtol=0, atol=2e-2 if on_gpu else 1e-5)
hopper = on_gpu and torch.cuda.get_device_capability() == (9, 0)
assert [call.backend for call in served] == ["cuda" if hopper else "triton" if on_gpu else "torch"] * 4, served
"""


def test_transformers_finds_both():
    environment = os.environ | {"PYTHONPATH": str(Path(headlong.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
