"""Runs each page's examples. A block whose fence names a file is written to that file."""

import os
import re
import sys
from pathlib import Path

import pytest
import reference
from support import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SLOW = "build", "frameworks", "models", "precision"
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.M | re.S)


def test_links_hold():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


@pytest.mark.parametrize(
    "page", [pytest.param(x, id=x.name, marks=[pytest.mark.slow] * (x.stem in SLOW)) for x in PAGES]
)
def test_examples_run(page, tmp_path):
    text, script = page.read_text(), ""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, name, code in BLOCK.findall(text):
        if name:
            (tmp_path / name).write_text(code)
        elif language == "python":
            script += code
        elif language == "sh":
            run("sh", "-ec", code, cwd=tmp_path, env={**os.environ, "PATH": path})
    (tmp_path / "page.py").write_text(script)
    run(sys.executable, "page.py", cwd=tmp_path)


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run `make docs`"
