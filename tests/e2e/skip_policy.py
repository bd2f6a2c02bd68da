"""A pytest plugin. With INGOT_STRICT_SKIPS=1, as in CI, a skipped test fails, unless its reason starts
with "hardware: " (the machine or its kernel lacks something that can't be installed) or "opt-in: "."""

import os

import pytest

ALLOWED = ("hardware: ", "opt-in: ")


def enforce(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("INGOT_STRICT_SKIPS") == "1":
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED):
            report.outcome = "failed"
            report.longrepr = f"skipped for a reason other than hardware or opt-in: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return enforce((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return enforce((yield))
