"""What happens to calls when NVRTC or the driver's library is missing, or a kernel does not compile."""

import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch

import headlong
from headlong._backends import selection
from headlong._backends.cuda import registry
from headlong._backends.cuda.jit import cache, compiler, driver, program
from headlong._backends.cuda.jit.program import Program, dry_run
from headlong._backends.targets import TARGETS
from tests.backends.cuda.jit.test_cache import run_python

X = torch.ones(1, 9, 1, 16, dtype=torch.float16)


@pytest.fixture
def hopper(monkeypatch, tmp_path):
    """Takes the CPU for a Hopper GPU, with Triton's interpreter behind it and an empty disk cache."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter")
    monkeypatch.setenv("HEADLONG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(selection, "_needs_gpu", lambda device: None)
    monkeypatch.setattr(selection, "_warned", threading.Lock())
    monkeypatch.setattr(registry, "_gpu", lambda device: TARGETS["sm_90"])
    monkeypatch.setattr(driver, "library", lambda: None)
    monkeypatch.setattr(compiler, "_failures", {})
    memories = compiler.compiler_fault, compiler.evident_fault, program.loaded
    for memory in memories:
        memory.cache_clear()
    yield
    for memory in memories:
        memory.cache_clear()


def remove(part, monkeypatch):
    def missing(*arguments):
        raise {"nvrtc": compiler.CompileError("libnvrtc.so: no such"), "driver": OSError("libcuda.so.1: no such")}[part]

    monkeypatch.setattr(compiler if part == "nvrtc" else driver, "library", missing)


each_part = pytest.mark.parametrize(("part", "words"), [("nvrtc", "libnvrtc"), ("driver", "libcuda")])


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("other_kernels", [False, True])
@each_part
def test_calls_go_to_triton_with_one_warning(part, words, other_kernels, monkeypatch):
    remove(part, monkeypatch)
    if other_kernels:
        cache.cached("other", lambda: b"")
    q, pool = X.clone().requires_grad_(), torch.zeros_like(X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = headlong.attention(q, X, X)
        out.sum().backward()
        headlong.store_kv(X, X, pool, pool.clone(), torch.arange(9)[None])
    (message,) = [str(warning.message) for warning in caught if "Headlong" in str(warning.message)]
    assert all(word in message for word in (words, "triton", "headlong doctor"))
    assert out.equal(X)
    assert pool.equal(X)
    assert not q.grad.any()
    if not other_kernels:
        explanation = headlong.explain(headlong.attention, X, X, X)
        assert explanation.backend == "triton"
        assert words in str(explanation)


@pytest.mark.usefixtures("hopper")
@pytest.mark.filterwarnings("error:Headlong")
@each_part
def test_a_forced_call_is_refused(part, words, monkeypatch):
    remove(part, monkeypatch)
    for _ in range(2):  # as the fault is found, and once it is known
        with headlong.use_backend("cuda"), pytest.raises(ValueError, match=f"'cuda' back end cannot serve.*{words}"):
            headlong.attention(X, X, X)


@pytest.mark.usefixtures("hopper")
@pytest.mark.filterwarnings("error:Headlong")
def test_a_kernel_in_the_disk_cache_needs_no_compiler(monkeypatch):
    with dry_run() as sources:
        headlong.attention(X, X, X)
    (source,) = sources
    cache.cached(source.fingerprint("sm_90"), lambda: b"a cubin")
    remove("nvrtc", monkeypatch)
    asked = []

    class Driver:
        def __getattr__(self, name):
            return lambda *arguments: asked.append((name, arguments[-1])) or 0

    monkeypatch.setattr(program, "library", Driver)
    for module in (program, driver):
        monkeypatch.setattr(module, "lasting_set_up", lambda device: torch.no_grad())
    monkeypatch.setattr(Program, "_launch", lambda self, *arguments: asked.append("launch"))
    headlong.attention(X, X, X)
    assert (asked[0], asked[-1]) == (("cuModuleLoadData", b"a cubin"), "launch")
    assert not compiler.compiler_fault.cache_info().currsize


@pytest.mark.usefixtures("hopper")
@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch")
def test_a_kernel_that_does_not_compile_is_tried_once_and_goes_to_triton(monkeypatch):
    tried, original = [], compiler._compile

    def compile_wrongly(name, files, architecture):
        tried.append(name)
        return original(name, files | {"sm90/forward.cu": "#error fault"}, architecture)

    monkeypatch.setattr(compiler, "_compile", compile_wrongly)
    with pytest.warns(UserWarning, match=r"could not compile sm90/forward\.cu.*fault.*triton") as caught:
        outputs = [headlong.attention(X, X, X) for _ in range(2)]
    assert all(out.equal(X) for out in outputs)
    assert sum("Headlong" in str(warning.message) for warning in caught) == 1
    assert tried == ["empty.cu", "sm90/forward.cu"]
    with headlong.use_backend("cuda"), pytest.raises(ValueError, match=r"could not compile sm90/forward\.cu"):
        headlong.attention(X, X, X)


WITHOUT_BINDINGS = """
import sys
sys.modules["cuda"] = None
from headlong._backends.cuda.jit import compiler
print(compiler.compiler_fault())
"""


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch")
def test_compiling_needs_no_cuda_bindings():
    assert run_python(WITHOUT_BINDINGS) == "None"


WITHOUT_NVRTC = """
import sys, warnings, torch, headlong
ones = torch.ones(1, 9, 1, 16, dtype=torch.bfloat16, device="cuda")
if sys.argv[1] == "fill":
    headlong.attention(ones, ones, ones)
    sys.exit()
from headlong._backends.cuda.jit import compiler
def missing():
    raise compiler.CompileError("libnvrtc.so: no such file")
compiler.library = missing
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for x in (ones, ones.half(), ones.half(), ones):
        assert headlong.attention(x, x, x).equal(x)
        print(sum("Headlong" in str(one.message) for one in caught), "headlong._backends.triton" in sys.modules)
with headlong.use_backend("cuda"):
    assert headlong.attention(ones, ones, ones).equal(ones)
"""


@pytest.mark.only_on("cuda")
def test_on_a_gpu_only_the_kernels_that_are_missing_go_to_triton(backend, tmp_path):
    backend.must_run = False  # it runs in the other processes
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HEADLONG_CACHE_DIR": str(tmp_path)}
    for part in ("fill", "use"):
        command = [sys.executable, "-c", WITHOUT_NVRTC, part]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["0 False", "1 True", "1 True", "1 True"]
