"""The `gpu` marker and the `backend` fixture.

A test that takes `backend` runs once for each of `targets.TARGETS`, under `use_backend`, and fails unless that back
end ran. It is deselected where its `case` or `dtype` parameter is not served, which `backends/test_served.py` holds
the back end to, or where a marker rules it out:
`@pytest.mark.only_on("gpu")` and `@pytest.mark.not_on("cuda", "interpreter")` take either half of a target's id.
A test marked `slow_to_interpret` runs in Triton's interpreter only with `--interpret-all`, which takes minutes more.
Likewise, one marked `slow_to_compile` runs Triton on a GPU only with `--compile-all`.
On another GPU than Hopper, or under `HEADLONG_TARGET`, a test skips at its first call that needs Hopper.
"""

import gc
import importlib
import importlib.util
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None:
    from tests import interpreter

    interpreter.mend()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.oracle", "tests.fp8_oracle", "tests.rotary_oracle")

import headlong  # noqa: E402
from headlong._backends.cuda import registry  # noqa: E402
from headlong._backends.cuda.jit import compiler  # noqa: E402
from headlong._backends.selection import OPERATIONS  # noqa: E402
from headlong._ops import launch_cache  # noqa: E402
from tests import compilers  # noqa: E402
from tests.targets import TARGETS, Target, needs_hopper  # noqa: E402

_CASES = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--interpret-all", action="store_true", help="run the slow tests in Triton's interpreter too")
    parser.addoption("--compile-all", action="store_true", help="run the tests that compile many Triton kernels too")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_to_interpret: drop Triton's interpreter, unless --interpret-all is given")
    config.addinivalue_line("markers", "slow_to_compile: drop Triton on a GPU, unless --compile-all is given")
    config.addinivalue_line("markers", "only_on(*words): keep the targets whose id has one of these words")
    config.addinivalue_line("markers", "not_on(*words): drop the targets whose id has one of these words")


@pytest.fixture(autouse=True)
def _tuned_compiler(request):
    """Registers and instructions are judged under the NVRTC that the kernels are tuned for, whichever PyTorch has."""
    if request.node.get_closest_marker("compiles") and torch.version.cuda is not None:
        nvrtc = compilers.installed("tuned") or compiler.library()
        assert compilers.version(nvrtc) == compilers.TUNED, "`scripts/set-up test` installs the NVRTC for this test"
        request.getfixturevalue("monkeypatch").setattr(compiler, "library", lambda: nvrtc)


@pytest.fixture
def one_thread():
    """For small operations. On a busy machine, threads that wait for each other slow them tenfold."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=[pytest.param(id, marks=[pytest.mark.gpu] if id.endswith("gpu") else []) for id in TARGETS])
def backend(request, monkeypatch, one_thread):
    target = Target.named(request.param)
    if target.name == "triton":
        pytest.importorskip("triton")
    if target.id == "triton-interpreter" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton compiles for the GPU in this process; TRITON_INTERPRET=1 runs its interpreter")
    if target.name == "cuda" and (reason := registry.unsuitable(torch.device("cuda"))):
        pytest.skip(reason)

    for operation in OPERATIONS:
        module = importlib.import_module(f"headlong._backends.{target.name}.{operation}")

        def run(*arguments, operation=operation, original=module.run):
            earlier = len(target.runs)
            repeat = original(*arguments)
            if operation == "step":  # which may be made of other operations
                del target.runs[earlier:]
            target.runs.append(operation)

            def counted(launch):
                return launch and (lambda *given: (launch(*given), target.runs.append(operation)))

            if repeat is not None:
                return repeat._replace(launch=counted(repeat.launch), resized=counted(repeat.resized))

        monkeypatch.setattr(module, "run", run)
    launch_cache.clear()
    with headlong.use_backend(target.name):
        yield target


@pytest.fixture
def unchecked(backend, monkeypatch):
    """Lets bad values reach a back end on the CPU, as they do on a GPU."""
    monkeypatch.delenv("HEADLONG_CHECK", raising=False)
    if backend.device == "cpu":
        monkeypatch.setattr("headlong._ops.values.checks_wanted", lambda tensor: False)


@pytest.fixture
def gigabytes(backend):
    """For a test that needs up to 10 GB, which the GPU's other processes get back afterwards."""
    if backend.device == "cuda" and torch.cuda.get_device_properties(0).total_memory < 15 * 2**30:
        pytest.skip("needs a GPU with 16 GB")
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def collected_cases(request):
    """The `case` of every test that takes `backend`, deselected or not."""
    return list(request.config.stash[_CASES].values())


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        result = yield
    except ValueError as error:
        if needs_hopper(error):
            pytest.skip("needs a Hopper GPU")
        raise
    target = getattr(item, "funcargs", {}).get("backend")
    if isinstance(target, Target) and target.must_run:
        assert target.runs, f"the {target.name} back end never ran"
    return result


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    cases = item.config.stash.setdefault(_CASES, {})
    if parameters.get("backend") in TARGETS and "case" in parameters:
        cases[id(parameters["case"])] = parameters["case"]


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_served(item)])
    items[:] = filter(_is_served, items)
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the tests and all of PyTorch


def pytest_unconfigure():
    gc.unfreeze()  # or Triton 3.9's bindings report, at exit, that they have leaked


def _is_served(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("backend") not in TARGETS:
        return True
    target = Target.named(parameters["backend"])
    for id, marker, option in (
        ("triton-interpreter", "slow_to_interpret", "--interpret-all"),
        ("triton-gpu", "slow_to_compile", "--compile-all"),
    ):
        if target.id == id and item.get_closest_marker(marker) and not item.config.getoption(option):
            return False
    words = {target.id, *target.id.split("-")}
    return (
        all(words & set(marker.args) for marker in item.iter_markers("only_on"))
        and not any(words & set(marker.args) for marker in item.iter_markers("not_on"))
        and parameters.get("dtype", target.dtype) in target.dtypes
        and ("case" not in parameters or target.serves(parameters["case"]))
    )
