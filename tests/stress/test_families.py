"""What `scripts/sanitize` runs: one test for each family of kernels."""

import math
import re
from pathlib import Path

import pytest

from headlong._backends.cuda.jit import program
from headlong._backends.cuda.jit.source import KERNEL_FOLDER
from headlong._core.spec import Spec
from headlong._ops import launch_cache
from tests import gradients
from tests.stress.families import FAMILIES


def fill_what_tma_writes(monkeypatch):
    """initcheck does not see its stores, and would report the backward pass's reads of the output and of the sums in
    scratch. So those start as NaN, and the oracle finds any that is used unwritten."""

    def attend(original=gradients.attend, **arguments):
        launch_cache.clear()  # which make their own outputs
        return original(**arguments)

    def new_outputs(call, out, original=Spec.new_outputs):
        out, lse = original(call, out)
        return out.fill_(math.nan), lse

    def allocator(device, original=program.allocator):
        return lambda *layout: original(device)(*layout).fill_(255)

    monkeypatch.setattr(gradients, "attend", attend)
    monkeypatch.setattr(Spec, "new_outputs", new_outputs)
    monkeypatch.setattr(program, "allocator", allocator)


@pytest.mark.only_on("cuda", "torch-cpu")
@pytest.mark.parametrize("family", FAMILIES)
def test_family(backend, family, monkeypatch):
    kernels, calls = FAMILIES[family]
    launched = set()

    def loaded(source, *where, original=program.loaded):  # the profiler does not work under a sanitizer
        launched.add(source.stem)
        return original(source, *where)

    monkeypatch.setattr(program, "loaded", loaded)
    if "backward" in kernels:
        fill_what_tma_writes(monkeypatch)
    for call in calls:
        call.check(backend)
    assert launched == (kernels if backend.name == "cuda" else set())


def test_the_script_reaches_every_kernel():
    assert set().union(*(kernels for kernels, _ in FAMILIES.values())) == {
        path.stem for path in KERNEL_FOLDER.rglob("*.cu")
    }
    script = (Path(__file__).parents[2] / "scripts" / "sanitize").read_text()
    assert set(re.search(r'^families="(.*)"$', script, re.MULTILINE)[1].split()) == FAMILIES.keys()
