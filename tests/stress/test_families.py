"""What `scripts/sanitize` runs: one test for each family of kernels."""

import re
from pathlib import Path

import pytest

from headlong._backends.cuda.runtime import kernel
from headlong._backends.cuda.runtime.source import KERNEL_FOLDER
from tests.stress.families import FAMILIES


@pytest.mark.only_on("cuda", "torch-cpu")
@pytest.mark.parametrize("family", FAMILIES)
def test_family(backend, family, monkeypatch):
    kernels, calls = FAMILIES[family]
    launched = set()

    def loaded(source, device, original=kernel.loaded):  # the profiler does not work under a sanitizer
        launched.add(source.stem)
        return original(source, device)

    monkeypatch.setattr(kernel, "loaded", loaded)
    for call in calls:
        call.check(backend)
    assert launched == (kernels if backend.name == "cuda" else set())


def test_the_script_reaches_every_kernel():
    assert set().union(*(kernels for kernels, _ in FAMILIES.values())) == {
        path.stem for path in KERNEL_FOLDER.glob("*.cu")
    }
    script = (Path(__file__).parents[2] / "scripts" / "sanitize").read_text()
    assert set(re.search(r'^families="(.*)"$', script, re.MULTILINE)[1].split()) == FAMILIES.keys()
