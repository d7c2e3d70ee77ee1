import os
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def opsmith(*arguments, status=0, **environment):
    command = [sys.executable, "-m", "opsmith", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ([], "float32 = sigmoid("),
        (["--stage", "kernels", "--dtype", "float64"], "kernel(element, element, scalar"),
        (["--stage", "source"], "opsmith_entry"),
    ],
)
def test_show(options, wanted):
    shown = opsmith("show", f"{DEMO}:swiglu", *options)
    assert wanted in shown and "site-packages" not in shown


def test_show_errors():
    assert "Did you mean 'swiglu'?" in opsmith("show", f"{DEMO}:swigloo", status=1)
    assert "no such file" in opsmith("show", "missing.py:f", status=1)
    assert "FILE.py:NAME" in opsmith("show", DEMO, status=1)


def test_doctor_and_cache(tmp_path):
    cache = {"OPSMITH_CACHE_DIR": str(tmp_path)}
    (tmp_path / "notes.so").write_text("mine")
    assert "ok" in opsmith("doctor", **cache).split()
    assert "1 entries" in opsmith("cache", **cache)
    assert "removed 1" in opsmith("cache", "clear", **cache)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.so"]
    assert "no such program" in " ".join(opsmith("doctor", status=1, CXX="missing").split())
