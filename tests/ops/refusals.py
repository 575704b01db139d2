"""What it means for a call to be refused."""

import re

import pytest

import headlong
from headlong._backends.torch import backward, forward, merge, paged, quantize, rotate, sparse, step, store


def assert_refused(monkeypatch, function, arguments, error, message):
    """The call and `explain` both raise, and no back end runs. In `message`, "..." stands for any text."""
    for module in (forward, backward, merge, paged, sparse, store, step, rotate, quantize):
        monkeypatch.setattr(module, "run", lambda *_: pytest.fail("a back end ran"))
    pattern = ".*".join(map(re.escape, message.split("...")))
    with pytest.raises(error, match=pattern):
        function(**arguments)
    if function != headlong.Rope.build:
        with pytest.raises(error, match=pattern):
            headlong.explain(function, **arguments)
