"""Runs each Python block of the README and the manual. The blocks of a page share one namespace."""

import re
import sys
import traceback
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


def test_every_kind_of_refusal_is_shown_and_teaches(tmp_path, monkeypatch):
    page = ROOT / "docs/errors.md"
    raised = run_page(page, tmp_path, monkeypatch)
    assert {type(error) for error, _ in raised} >= set(ts.ConversionError.__subclasses__())
    for error, file in raised:
        text = "".join(traceback.format_exception(error.with_traceback(error.__traceback__.tb_next)))
        ((number, line, name),) = [
            (number, *found.groups())
            for number, written in enumerate(file.read_text().splitlines(), start=1)
            if (found := re.fullmatch(r" *(.*?)  # refused(?:: (`.*`))?", written))
        ]
        assert len(text.splitlines()) < 20, text
        assert f'"{file}", line {number}' in str(error) and line in str(error), text
        assert (name or "") in error.args[0] and error.cure and error.cure in text, text
        assert set(re.findall(r'File "(.*?)"', text)) <= {str(file), "<string>"}, text
    failing = [bool(expected_error(block)) for block in blocks(page)]
    assert not any(a and b for a, b in zip(failing, [*failing[1:], True], strict=True)), "a cure follows each mistake"
