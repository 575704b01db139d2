"""The kernels with key ranges, a `BlockMask` and a `score_mod`, which Triton's interpreter cannot show to compile."""

from tests.backends.triton.compile_ahead import check_fit


def test_they_compile():
    assert check_fit(["sm_80"], "--masks") == [["attention_forward", "query_gradients", "key_gradients"]]
