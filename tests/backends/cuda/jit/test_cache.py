"""The disk cache of kernels."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from headlong._backends.cuda.jit import cache

CONTENT = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADLONG_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def never():
    raise AssertionError("the entry was built again")


def test_an_entry_is_built_once():
    assert cache.cached("one", lambda: CONTENT) == CONTENT
    assert cache.cached("two", lambda: b"other") == b"other"
    assert cache.cached("one", never) == CONTENT


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:-1],
        lambda entry: entry[:999] + b"?" + entry[1000:],
        lambda entry: entry * 2,
    ],
    ids=["empty", "cut", "changed", "longer"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    cache.cached("one", lambda: CONTENT)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached("one", lambda: CONTENT) == CONTENT
    assert cache.cached("one", never) == CONTENT


def test_an_entry_under_another_name_is_not_used(folder):
    cache.cached("one", lambda: CONTENT)
    (folder / "one.kernel").rename(folder / "two.kernel")
    assert cache.cached("two", lambda: b"other") == b"other"


def test_a_failed_build_leaves_nothing(folder):
    with pytest.raises(AssertionError):
        cache.cached("one", never)
    assert not folder.exists()


def test_a_home_that_cannot_be_written_costs_a_warning(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # unlike permissions, this stops root too
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HEADLONG_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with pytest.warns(UserWarning, match=r"home/\.cache/headlong.*Set HEADLONG_CACHE_DIR"):
        assert cache.cached("one", lambda: CONTENT) == CONTENT


def test_a_failed_write_leaves_no_draft(folder):
    (folder / "one.kernel").mkdir(parents=True)
    with pytest.warns(UserWarning, match="cannot write"):
        assert cache.cached("one", lambda: CONTENT) == CONTENT
    assert [path.name for path in folder.iterdir()] == ["one.kernel"]


def run_python(program, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


# Loads the module by its path, which spares each process the import of PyTorch.
RACER = """
import contextlib, runpy, sys, warnings
warnings.simplefilter("error")
cache = runpy.run_path(sys.argv[1])
content = bytes(range(256)) * 4096
for turn in range(60):
    assert cache["cached"]("shared", lambda: content) == content
    (cache["cache_folder"]() / "shared.kernel").unlink(missing_ok=True)
print("agreed")
"""


def test_processes_may_race(folder):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: run_python(RACER, cache.__file__), range(4))) == ["agreed"] * 4
    assert not list(folder.iterdir())


CALL = """
import sys
sys.modules["cuda"] = None  # as with conda-forge's PyTorch, which has no cuda-bindings
import torch, headlong
ones = torch.ones(1, 9, 1, 16, dtype=torch.bfloat16, device="cuda")
with headlong.use_backend("cuda"):
    assert torch.equal(headlong.attention(ones, ones, ones), ones)
from headlong._backends.cuda.jit import compiler
print("compiled" if compiler.library.cache_info().currsize else "loaded")
"""


@pytest.mark.only_on("cuda")
def test_a_second_process_loads_the_kernel_without_the_compiler(backend):
    backend.must_run = False  # it runs in the other processes
    assert [run_python(CALL), run_python(CALL)] == ["compiled", "loaded"]
