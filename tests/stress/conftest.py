"""The options of a long run, and its report. They are known to pytest if it is given this folder or a file in it."""

from collections import Counter

import pytest

QUICK_CALLS = 12  # of each function's first form


def pytest_addoption(parser):
    group = parser.getgroup("stress")
    group.addoption("--calls", type=int, metavar="N", help="run every form, and at least N drawn calls in all")
    group.addoption("--call", type=int, metavar="INDEX", help="run only this call of the chosen forms")
    group.addoption("--draw", type=int, default=0, metavar="SEED", help="draw other forms, calls and garbage")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Gives each form its share of the calls, once every other choice among the tests has been made."""
    calls, call = config.getoption("calls"), config.getoption("call")
    forms = [item for item in items if "form_calls" in getattr(item, "fixturenames", ())]
    if calls is None and call is None:
        dropped = {item for item in forms if item.callspec.params["form"]}
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
    running = sum(not item.get_closest_marker("skip") for item in forms)
    share = QUICK_CALLS if calls is None else -(-calls // max(running, 1))
    config.stash[_CALLS] = range(share) if call is None else [call]


_CALLS = pytest.StashKey()


@pytest.fixture
def form_calls(request):
    return request.config.stash[_CALLS]


@pytest.fixture
def draw(request):
    return request.config.getoption("draw")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("calls") is None:
        return
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ())]
    properties = [pair for report in reports for pair in report.user_properties]
    counts = sum((Counter(value) for name, value in properties if name == "counts"), Counter())
    terminalreporter.section("drawn calls")
    for name, count in sorted(counts.items()):
        terminalreporter.line(f"{count:7}  {name}")
    for name, value in properties:
        if name == "repeat":
            terminalreporter.line(value)
