"""Reads and runs the pages of the manual. `python tests/manual.py PAGE` runs one in the current folder.

A page's `python` blocks share one namespace. One that starts with `# raises NAME` must do so. An `output` block gives
what the block before it prints or raises, with `...` for any text. Of `sh` blocks, the `tostatic` commands are run.
"""

import contextlib
import doctest
import io
import re
import shlex
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import tostatic as ts
from tostatic import cli
from tostatic_runtime import passes

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


@dataclass
class Block:
    language: str
    text: str

    @property
    def expected_error(self):
        match = re.match(r"# raises (\S+)\n", self.text)
        return eval(match[1], {"ts": ts}) if match else ()

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").replace("&&", "\n").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks(page, language=None):
    return [Block(*found) for found in FENCED.findall(page.read_text()) if language in (None, found[0])]


def run_page(page, module):
    """Gives each error that the page says it raises, with the file of its block."""
    raised, shown = [], ""
    for number, block in enumerate(blocks(page), start=1):
        if block.language == "python":
            file = Path(f"block_{number}.py").resolve()
            shown, error = run_python(block, file, module)
            raised += [(error, file)] if error else []
        elif block.language == "output":
            matches = doctest.OutputChecker().check_output(block.text, shown, doctest.ELLIPSIS)
            assert matches, f"block {number} of {page.name} should read:\n{shown}"
        elif block.language == "sh":
            for program, *arguments in block.commands:
                assert program != "tostatic" or cli.main(arguments) == 0, arguments
    return raised


def run_python(block, file, module):
    """What it showed, and the error that it was to raise."""
    file.write_text(block.text)
    module.__file__ = str(file)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block.text, str(file), "exec"), vars(module))
    except block.expected_error as error:
        return f"{type(error).__name__}: {error}\n", error
    assert not block.expected_error, f"this did not raise:\n{block.text}"
    return printed.getvalue(), None


if __name__ == "__main__":
    passes.verify_each_pass = True
    sys.modules["__main__"] = types.ModuleType("__main__")
    run_page(Path(sys.argv[1]), sys.modules["__main__"])
