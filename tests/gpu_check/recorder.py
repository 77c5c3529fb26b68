"""A pytest plugin that records each check's outcome, and each check that this machine cannot run."""

from tests.gpu_check.records import record


def pytest_collection_modifyitems(config, items):
    for item in list(items):
        if lacking := [mark.args[0] for mark in item.iter_markers("needs") if not mark.kwargs["present"]]:
            record("checks", {"name": item.nodeid, "outcome": "not run", "reason": f"it needs {lacking[0]}"})
            items.remove(item)
            config.hook.pytest_deselected(items=[item])


def pytest_collectreport(report):
    if not report.passed:
        _record(report)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _record(report)


def _record(report):
    record("checks", {"name": report.nodeid, "outcome": report.outcome, "reason": report.longreprtext or None})
