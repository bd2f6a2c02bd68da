"""In CI, only missing hardware and an opt-in may skip a test."""

import sys

from support import ROOT, run

TESTS = """
import pytest
def test_gpu(): pytest.skip("hardware: no GPU")
@pytest.mark.skipif(True, reason="opt-in: slow")
def test_slow(): pass
def test_tool(): pytest.skip("no tool")
@pytest.mark.skipif(True, reason="no library")
def test_library(): pass
"""


def test_other_skips_fail(tmp_path):
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest; pytest.importorskip('absent_module')")
    env = {"PYTHONPATH": ROOT / "tests/e2e", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "skip_policy", "--continue-on-collection-errors"]
    for strict, status, summary in [(0, 0, "5 skipped"), (1, 1, "1 failed, 2 skipped, 2 errors")]:
        result = run(*command, env={**env, "INGOT_STRICT_SKIPS": strict}, cwd=tmp_path, status=status)
        assert summary in result.stdout
