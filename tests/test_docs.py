"""Runs each Python block of the README and the manual. The blocks of a page share one namespace."""

import re
import sys
import types
from pathlib import Path

import pytest

import tostatic as ts

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```$", page.read_text())


def expected_error(block):
    match = re.match(r"# raises (\S+)\n", block)
    return match and eval(match[1], {"ts": ts})


def run_page(page, folder, monkeypatch):
    """Each error that the page says it raises, with the file of its block."""
    module, raised = types.ModuleType("__main__"), []
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.chdir(folder)
    for number, block in enumerate(blocks(page), start=1):
        file = folder / f"block_{number}.py"
        file.write_text(block)
        module.__file__, code = str(file), compile(block, str(file), "exec")
        if error := expected_error(block):
            with pytest.raises(error) as caught:
                exec(code, vars(module))
            raised.append((caught.value, file))
        else:
            exec(code, vars(module))
    return raised


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    raised = run_page(page, tmp_path, monkeypatch)
    assert len(raised) == page.read_text().count("```python\n# raises ")
