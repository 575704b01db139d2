"""Each family of kernel compiles to the code that it is meant to. NVRTC needs no GPU for that."""

import json
import re
import subprocess
from collections import defaultdict

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32

from headlong._backends.cuda import merge
from headlong._backends.cuda.launchers import backward, backward_tiles, decode, decode_tiles, forward, prepare
from headlong._backends.cuda.launchers.forward import Variant
from headlong._backends.cuda.launchers.forward_tiles import choose_tiles
from headlong._backends.cuda.runtime import compiler
from headlong._backends.cuda.runtime.source import KERNEL_FOLDER, Source

PLAIN = Variant(bfloat16, bfloat16, bfloat16, packed=False, paged=False, softcap=False, biased=False)
LOADED = Variant(float16, float16, float16, packed=True, paged=False, softcap=True, biased=True)
WIDE = LOADED._replace(output_format=float32)
PAGED = LOADED._replace(paged=True)
QUANTISED = PLAIN._replace(cache_format=float8_e4m3fn, packed=True, paged=True, biased=True)

# The widest dims of each row of the tile table, where registers are scarcest, and the most uneven.
DIMS = [(64, 64), (96, 96), (128, 128), (160, 160), (192, 192), (256, 256), (192, 128), (256, 8), (8, 256)]


def compile_or_skip(source):
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of PyTorch")
    return compiler.compile_source(source)


def outer_sums(source):
    """How many floats a thread keeps in local memory on purpose."""
    constants = re.findall(r"auto (\w+) = (\d+|true|false);", dict(source.generated)["constants.cuh"])
    known = defaultdict(int, {name: json.loads(value) for name, value in constants})
    return {
        "forward": known["VALUE_DIM"] // 2 + 4,
        "decode": known["FRAGMENTS"] * (known["VALUE_DIM"] // 4 + 4),
        "backward": (known["WANTS_DQ_DK"] * known["HEAD_DIM"] + known["WANTS_DV"] * known["VALUE_DIM"]) // 2,
    }.get(source.stem, 0)


def compile_cleanly(source):
    compiled = compile_or_skip(source)
    assert f" {4 * outer_sums(source)} bytes stack frame, 0 bytes spill stores" in compiled.log
    assert not re.search(r"warning|C75\d\d", compiled.log), compiled.log  # C75xx: wgmma or setmaxnreg was undone
    return compiled.cubin


@pytest.mark.parametrize(
    ("variant", "dims"),
    [*((LOADED, dims) for dims in DIMS), (WIDE, (128, 128)), (PAGED, (128, 128)), (QUANTISED, (64, 64))],
    ids=str,
)
def test_forward_has_no_spill_and_no_serialised_product(variant, dims):
    compile_cleanly(forward.source(variant, choose_tiles(*dims)))


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_exponentials_run_under_the_output_product(dim, tmp_path):
    disassembler = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    tiles = choose_tiles(dim, dim)
    (tmp_path / "kernel.cubin").write_bytes(compile_cleanly(forward.source(PLAIN, tiles)))
    code = subprocess.run([disassembler, "-c", tmp_path / "kernel.cubin"], capture_output=True, text=True, check=True)
    # From the wait that leaves one product running to the wait for that one.
    (overlapped,) = re.findall(r"DEPBAR\.LE gsb0, 0x1(.*?)DEPBAR\.LE gsb0, 0x0", code.stdout, re.DOTALL)
    assert overlapped.count("MUFU.EX2") >= 0.75 * tiles.block_keys / 2


PLAIN_BACKWARD = backward.Variant(bfloat16, bfloat16, packed=False, softcap=False, alibi=False)
LOADED_BACKWARD = backward.Variant(float16, float32, packed=True, softcap=True, alibi=True)


@pytest.mark.parametrize(
    ("variant", "dims"),
    [
        *((PLAIN_BACKWARD, dims) for dims in [(64, 64), (128, 128), (256, 256), (192, 128), (256, 8), (8, 256)]),
        *((LOADED_BACKWARD, dims) for dims in [(64, 64), (96, 96), (256, 256)]),
    ],
    ids=str,
)
def test_backward_has_no_spill_and_no_serialised_product(variant, dims):
    for shape in backward_tiles.choose_passes(*dims, variant.softcap):
        compile_cleanly(backward.source(variant, shape))


@pytest.mark.parametrize(("dtype", "packed"), [(bfloat16, False), (float32, True)], ids=str)
def test_prepare_has_no_spill(dtype, packed):
    compile_cleanly(prepare.source(bfloat16, dtype, dtype, packed))


@pytest.mark.parametrize(
    ("dim", "rows", "cache_format"),
    [
        (128, 4, bfloat16),
        (128, 32, float8_e4m3fn),
        (128, 64, bfloat16),
        (256, 32, float8_e5m2),
        (512, 16, float8_e4m3fn),
    ],
    ids=str,
)
def test_decode_has_no_spill(dim, rows, cache_format):
    tiles = decode_tiles.choose_tiles(dim, dim, cache_format.itemsize, rows)
    compile_cleanly(decode.source(bfloat16, cache_format, True, tiles))


@pytest.mark.parametrize(("dtype", "columns"), [(bfloat16, 8), (float16, 1), (float32, 8)], ids=str)
def test_merge_has_no_spill(dtype, columns):
    compile_cleanly(merge.source(dtype, columns))


def test_a_failed_compilation_shows_the_compilers_words():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile merge\.cu.*no constants"):
        compile_or_skip(Source("merge", (("constants.cuh", "#error no constants"),), 32, 0))


def test_a_change_to_any_header_changes_the_name_in_the_cache(monkeypatch):
    kernel = forward.source(PLAIN, choose_tiles(64, 64))
    files, name = Source("forward", (), 32, 0).files(), kernel.fingerprint()
    assert files.keys() == {path.relative_to(KERNEL_FOLDER).as_posix() for path in KERNEL_FOLDER.rglob("*.cu*")}
    for changed in files:
        edited = files | {changed: files[changed] + "\n"}
        monkeypatch.setattr("headlong._backends.cuda.runtime.source._kernel_files", edited.copy)
        assert kernel.fingerprint() != name


def test_each_variant_has_its_own_name_in_the_cache():
    variants = [
        PLAIN,
        *(PLAIN._replace(**{name: value}) for name, value in LOADED._replace(paged=True)._asdict().items()),
    ]
    names = {forward.source(variant, choose_tiles(dim, dim)).fingerprint() for variant in variants for dim in (64, 80)}
    assert len(names) == 2 * len(variants)
