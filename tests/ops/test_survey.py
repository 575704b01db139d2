"""A key tells calls apart alike, whether their tensors' layouts are read or pass a guard."""

import pytest
import torch

from headlong._ops import survey
from headlong._ops.survey import survey_for


def tensor(*shape):
    return torch.empty(shape or (40, 2, 8))


@pytest.fixture
def reads(monkeypatch):
    """Lists the times that layouts are read."""
    seen, original = [], survey._Layouts.followed_by
    monkeypatch.setattr(survey._Layouts, "followed_by", lambda *given: seen.append(1) or original(*given))
    return seen


def guarded(arguments, reads):
    """Return a function from arguments to their key or None, and the key of these, which now have a guard."""
    read = survey_for(arguments)
    for _ in range(3):
        reads.clear()
        key = read(arguments.values())[0]
    assert not reads
    return lambda **others: (signature := read((arguments | others).values())) and signature[0], key


OTHERS = {
    "first_size": lambda: tensor(200, 2, 8),
    "size": lambda: tensor()[..., :7],
    "strides": lambda: tensor(40, 8, 2).mT,
    "rank": lambda: tensor()[..., None],
    "no_rank": lambda: tensor()[0, 0, 0],
    "dtype": lambda: tensor().int(),
    "device": lambda: tensor().to("meta"),
    "requires_grad": lambda: tensor().requires_grad_(),
    "negated": lambda: torch._neg_view(tensor()),
    "alignment": lambda: tensor(641)[1:].view(40, 2, 8),
    "sparse": lambda: tensor().to_sparse(),
    "compressed": lambda: torch.eye(3).to_sparse_csr(),
    "mkldnn": lambda: tensor().to_mkldnn(),
    "nested": lambda: torch.nested.nested_tensor([tensor(2, 8)] * 40),
    "subclass": lambda: tensor().as_subclass(type("Subclass", (torch.Tensor,), {})),
}


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("twins", [False, True])
@pytest.mark.parametrize("names", [("q", "k", "v"), ("q", "k_cache", "out")], ids=["dense", "cached"])
def test_no_other_tensor_passes_a_guard(reads, names, twins, other):
    arguments = dict.fromkeys(names, tensor()) if twins else {name: tensor() for name in names}
    for name in names:
        key_of, key = guarded(arguments, reads)
        assert key_of(**{name: OTHERS[other]()}) != key
        assert key_of() == key


def test_a_tensor_that_changes_in_place_fails_its_guard(reads):
    key_of, key = guarded({"q": (q := tensor(8, 2, 8))}, reads)
    q.transpose_(0, 2)
    assert key_of() != key


def test_a_new_token_count_passes_the_guard(reads):
    key_of, key = guarded({"q": tensor(), "k_cache": tensor(), "out": tensor()}, reads)
    assert key_of(q=tensor(41, 2, 8), out=tensor(41, 2, 8)) == key
    assert key_of(q=tensor(41, 2, 8)) != key
    assert not reads


def test_a_guard_follows_the_thread_s_state_and_keeps_the_key(reads):
    arguments = {"q": tensor(), "k": tensor()}
    _, key = guarded(arguments, reads)
    with torch.inference_mode():
        assert guarded(arguments, reads)[1] == key


def test_layouts_that_take_turns_make_no_guard(monkeypatch):
    monkeypatch.setattr(survey, "tensor_guard", None)
    read = survey_for([tensor(), 1])
    keys = [read([tensor(3 + turn % 2, 5), 1])[0] for turn in range(4)]
    assert keys[0] == keys[2] != keys[1] == keys[3]
