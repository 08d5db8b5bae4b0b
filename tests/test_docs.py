"""The manual is true: its examples run, its commands and links name real things, and its API is the real one."""

import ast
import functools
import inspect
import re
import subprocess
import sys
import tomllib
import traceback
import types

import pytest

import manual
import tostatic as ts
import tostatic_runtime
from manual import PAGES, ROOT, blocks

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
API = (ROOT / "docs/api.md").read_text()


def each_page(language=None):
    pages = [page for page in PAGES if language is None or blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page("python")
def test_page_runs(page, tmp_path):
    """In a process of its own, since a page may register ops."""
    done = subprocess.run([sys.executable, manual.__file__, page], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@each_page()
def test_every_block_is_of_a_kind_that_is_checked_or_is_no_code(page):
    assert {block.language for block in blocks(page)} <= {"python", "output", "sh", "text", "json"}


@each_page("sh")
def test_commands_name_real_extras_files_and_flags(page):
    for words in (words for block in blocks(page, "sh") for words in block.commands):
        line = " ".join(words)
        assert {extra for found in re.findall(r"\.\[(.*?)\]", line) for extra in found.split(",")} <= EXTRAS.keys()
        assert all((ROOT / word).exists() for word in words if re.fullmatch(r"\w+/[\w/.]*", word)), line
        match = re.search(r"python3? (?:-m (?!venv|pip|pytest|mpi4py)([\w.]+)|(\S+\.py))(.*)", line)
        if match:
            source = program_file(match[2] or match[1].replace(".", "/")).read_text()
            assert all(f'"{flag}"' in source for flag in re.findall(r" (--[\w-]+)", match[3])), line


def program_file(name):
    files = [folder / f"{name}{ending}" for folder in (ROOT, ROOT / "tests") for ending in ("", ".py", "/__main__.py")]
    (file,) = [file for file in files if file.is_file()]
    return file


@each_page()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([\w-]*)\)", manual.FENCED.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []


def test_every_kind_of_refusal_is_shown_and_teaches(tmp_path, monkeypatch):
    page, module = ROOT / "docs/errors.md", types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.chdir(tmp_path)
    raised = [found for found in manual.run_page(page, module) if isinstance(found[0], ts.ConversionError)]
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
    failing = [bool(block.expected_error) for block in blocks(page, "python")]
    assert not any(a and b for a, b in zip(failing, [*failing[1:], True], strict=True)), "a cure follows each mistake"


def documented_names():
    """Each name in a first column of the API's tables, with its parameters if it is shown with them."""
    cells = " ".join(re.findall(r"(?m)^\| (.*?) \|", API))
    found = re.findall(r"`((?:ts|nn|tostatic_runtime)\.[\w.]+)(\(.*?\))?`", cells)
    return {re.sub(r"^nn\.", "ts.nn.", name): parameters for name, parameters in found}


def public_names(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public_names(value, f"{prefix}.{name}") if inspect.ismodule(value) else [f"{prefix}.{name}"]


def test_the_api_has_every_public_name():
    public = {*public_names(ts, "ts"), *public_names(tostatic_runtime, "tostatic_runtime")}
    documented = documented_names().keys()
    assert public - documented == set()
    assert {name for name in documented - public if name.rpartition(".")[0] not in public} == set()


def test_the_api_has_the_real_signatures():
    for name, shown in documented_names().items():
        root, *path = name.split(".")
        value = functools.reduce(getattr, path, {"ts": ts, "tostatic_runtime": tostatic_runtime}[root])
        assert shown or not inspect.isroutine(value), f"{name} lacks its parameters"
        if shown:
            real = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
            expected = inspect.Signature([parameter for parameter in real if parameter.name != "self"])
            assert ast.unparse(ast.parse(f"def f{shown}: ...").body[0].args) == str(expected)[1:-1], name


def test_the_api_has_every_environment_variable():
    sources = "".join(
        path.read_text() for package in ("tostatic", "runtime") for path in ROOT.glob(f"{package}/**/*.py")
    )
    assert set(re.findall(r"TOSTATIC_\w+", API)) == set(re.findall(r"TOSTATIC_\w+", sources))
