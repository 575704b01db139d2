"""A back end declines exactly the cases that `Target.serves` says it does, so a deselected test hides nothing."""

from dataclasses import replace

import pytest
import torch

import headlong
from headlong._backends.cuda.jit.program import dry_run
from headlong._backends.selection import select
from headlong._core.sparse import SparseBackwardCall
from headlong._ops.sparse import as_pools, describe_sparse
from tests.backends import test_rotate as test_rotate_cases
from tests.backends.step import test_cases as test_step_cases
from tests.backward_cases import SUMS
from tests.cases import CASES
from tests.fp8_cases import FP8_CASES
from tests.fp8_inputs import FP8Case
from tests.gradients import FORWARD_ONLY
from tests.inputs import Case
from tests.paged_cases import LATENT_CASES, PAGED_CASES
from tests.paged_inputs import PagedCase
from tests.sparse_cases import FP8, PLAIN, QUICK, QUICK_FP8, with_gradients
from tests.sparse_inputs import SparseCase
from tests.step_inputs import RotateCase, StepCase
from tests.targets import Target

TABLES = [*CASES, *SUMS, *FP8_CASES, *PAGED_CASES, *test_step_cases.CASES, *test_rotate_cases.CASES]
TABLES += [*LATENT_CASES, *QUICK, *PLAIN, *QUICK_FP8, *FP8, *with_gradients(QUICK + PLAIN)]
# These stand for the tests that are deselected by their `dtype`.
EACH_DTYPE = [
    replace(case, dtype=dtype)
    for case in (Case("dense", 3), PagedCase("paged", [3]), StepCase("step", [3]), RotateCase("rotate"))
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)
]


def calls(case, device, dtype):
    """Each function that tests call with this case, and its arguments."""
    arguments = case.build(device, dtype)
    if isinstance(case, SparseCase):
        yield sparse_backward if case.backward else headlong.sparse_attention, arguments
        return
    functions = {RotateCase: headlong.qk_norm_rope, StepCase: headlong.attention_step}
    if isinstance(case, (PagedCase, RotateCase)):
        yield functions.get(type(case), headlong.paged_attention), arguments
        return
    yield headlong.varlen_attention if case.packed else headlong.attention, arguments
    if not isinstance(case, FP8Case) and "dropout_p" not in arguments:
        q, v = arguments["q"], arguments["v"]
        out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
        lse = q.new_zeros(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32)).mT
        shared = {name: value for name, value in arguments.items() if name not in FORWARD_ONLY}
        yield headlong.attention_backward, shared | {"dout": out, "out": out, "lse": lse}


def sparse_backward(**arguments):
    """Choose the back end of both passes. The backward one has no public function to explain."""
    call = as_pools(describe_sparse(headlong.sparse_attention.__kwdefaults__ | arguments))
    select("sparse", call)
    out, lse, _ = call._replace(return_lse=True).new_outputs()
    q = call.q if call.q_rope is None else torch.cat([call.q, call.q_rope], -1)
    select("sparse_backward", SparseBackwardCall(call._replace(q=q, q_rope=None), out, lse, out, None, False))


def refusal(function, arguments):
    try:
        function(**arguments) if function is sparse_backward else headlong.explain(function, **arguments)
    except ValueError as error:
        if "back end cannot serve this call" not in str(error):
            raise
        return str(error)
    return None


def disagreements(target, cases, device):
    for case in {repr(case): case for case in cases}.values():
        served = target.serves(replace(case, large=False))
        if served and case.large:  # slow to build, and its own test fails if it is declined
            continue
        for function, arguments in calls(case, device, target.dtype):
            expected = served
            if function is headlong.attention_backward:  # which splits no keys, as an invariant call does not
                expected = target.serves(replace(case, large=False, options=case.options | {"batch_invariant": True}))
            if ((reason := refusal(function, arguments)) is None) != expected:
                yield f"{function.__name__} on {case}: {reason or 'accepted, but its tests are deselected'}"


@pytest.mark.usefixtures("one_thread")
def test_cuda_declines_what_is_deselected_and_nothing_else(collected_cases):
    with dry_run(), headlong.use_backend("cuda"):
        assert not list(disagreements(Target.named("cuda-gpu"), [*TABLES, *EACH_DTYPE, *collected_cases], "cpu"))


@pytest.mark.only_on("triton")
def test_triton_declines_what_is_deselected(backend, collected_cases):
    backend.must_run = False
    others = [case for case in (*TABLES, *collected_cases) if not backend.serves(replace(case, large=False))]
    assert not list(disagreements(backend, [*EACH_DTYPE, *others], backend.device))


def test_a_disagreement_is_found_either_way(monkeypatch):
    cases = [Case("served", 3), Case("declined", 3, dims=(4, 4))]
    monkeypatch.setattr(Target, "serves", lambda self, case: case.name != "served")
    with dry_run(), headlong.use_backend("cuda"):
        found = list(disagreements(Target.named("cuda-gpu"), cases, "cpu"))
    assert ["accepted" in line for line in found] == [True, True, False, False]
