"""What goes into a compiled kernel, what names it, and how its arguments are packed."""

import re
import struct

import pytest
import torch

from headlong._backends.cuda import merge, registry
from headlong._backends.cuda.jit import compiler, source, structs
from headlong._backends.cuda.sm90 import forward
from tests.backends.cuda.test_compilation import LOADED, PLAIN, compile_or_skip

MERGE, FORWARD = merge.source(torch.float16, 8), forward.source(PLAIN, forward.choose_tiles(64, 64))


def test_a_failed_compilation_shows_the_compilers_words():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile smxx/merge\.cu.*\"COLUMNS\" is undefined"):
        compile_or_skip(MERGE._replace(constants=""))


def test_the_name_in_the_cache_follows_what_the_kernel_includes_and_nothing_else(monkeypatch):
    files, name = source.included("sm90/forward.cu"), FORWARD.fingerprint("sm_90")
    assert {"common.cuh", "attention/mask.cuh"} < files.keys()
    assert not [each for each in files if "decode" in each or "backward" in each]
    for changed in files:
        monkeypatch.setattr(source, "included", lambda _, changed=changed: files | {changed: files[changed] + "\n"})
        assert FORWARD.fingerprint("sm_90") != name


def test_each_variant_and_architecture_has_its_own_name_in_the_cache():
    changes = {name: value or True for name, value in LOADED._asdict().items()}
    changes["elements"] = PLAIN.elements._replace(dropout=True)
    variants = [PLAIN, *(PLAIN._replace(**{name: value}) for name, value in changes.items())]
    sources = [forward.source(variant, forward.choose_tiles(dim, dim)) for variant in variants for dim in (64, 80)]
    names = {each.fingerprint(architecture) for each in sources for architecture in ("sm_90", "sm_100")}
    assert len(names) == 4 * len(variants)


def test_every_file_belongs_to_a_registered_kernel():
    used = {name for kernel in registry.KERNELS for name in source.included(f"{kernel.path}.cu")}
    assert used == {path.relative_to(source.KERNEL_FOLDER).as_posix() for path in source.KERNEL_FOLDER.rglob("*.cu*")}


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch")
def test_the_architecture_is_an_argument_and_a_dump_holds_the_sources_and_the_code(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADLONG_DUMP_DIR", str(tmp_path))
    cubin = compiler.compile_source(MERGE, "sm_120").cubin
    folder = tmp_path / MERGE.fingerprint("sm_120")
    assert ".target sm_120a" in (folder / "kernel.ptx").read_text()
    assert (folder / "kernel.cubin").read_bytes() == cubin
    assert "COLUMNS = 8" in (folder / "constants.cuh").read_text()
    assert "headlong_merge" in (folder / "smxx" / "merge.cu").read_text()


def packed(kind, **values):
    buffer, addresses = bytearray(kind.size), []
    kind.pack(values, buffer, 0, addresses)
    return bytes(buffer), addresses


def test_fields_go_by_name_and_all_must_be_named():
    mask = structs.arguments_of(FORWARD).members["problem"][1].members["mask"][1]
    assert packed(mask, right=2, left=1) == (struct.pack("2i", 1, 2), [])
    with pytest.raises(KeyError, match="right"):
        packed(mask, left=1, rihgt=2)
    for wrong in ({"left": 1}, {"left": 1, "right": 2, "middle": 3}):
        with pytest.raises(TypeError, match=re.escape("Mask has the fields ['left', 'right']")):
            packed(mask, **wrong)


def test_arrays_and_addresses():
    part, tensor = structs.arguments_of(MERGE).members["parts"][1].members[0][1], torch.zeros(1)
    content, addresses = packed(part, out=None, lse=tensor, out_strides=(1, 2, 3, 4), lse_strides=None, format=2)
    assert content == struct.pack("2Q 4q 3q i4x", 0, 0, 1, 2, 3, 4, 0, 0, 0, 2)
    assert addresses == [(8, tensor)]


def test_a_layout_that_is_not_the_compilers_does_not_compile(monkeypatch):
    kind = structs.arguments_of(MERGE)
    monkeypatch.setattr(kind, "members", kind.members | {"out": kind.members["lse"], "lse": kind.members["out"]})
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compile_or_skip(MERGE)
