"""What `make docs` writes is current, and the reference leaves nothing out."""

import ast
import re
import runpy
from types import SimpleNamespace

import pytest

from bertsmith.models.layout import Layout
from bertsmith.outputs import RESULT_FILES
from support.data import ROOT

# One of our processes sets these for another.
INTERNAL_VARIABLES = {"BERTSMITH_IN_SCRIPT", "BERTSMITH_PROGRESS_EVENTS"}


@pytest.fixture(scope="module")
def generate():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/generate.py")))


def test_the_reference_page_is_current(generate):
    assert generate.PAGE.read_text() == generate.page(), "run `make docs`"


def test_the_typed_arguments_are_current(generate):
    stored = ast.parse(generate.TYPED_MODULE.read_text())
    assert ast.dump(stored) == ast.dump(ast.parse(generate.typed_module())), "run `make docs`"


def test_it_has_every_variable_and_no_other(generate):
    def variables(text):
        return set(re.findall(r"BERTSMITH_[A-Z_]+", text))

    source = "".join(path.read_text() for path in ROOT.glob("code/**/*.py"))
    assert variables(generate.page()) == variables(source) - INTERNAL_VARIABLES


def test_it_has_every_file(generate):
    side_files = [path.name for path in Layout.of(ROOT).side_files]
    page = generate.page()
    assert [name for name in [*side_files, *RESULT_FILES] if f"| `{name}` |" not in page] == []
