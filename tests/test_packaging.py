"""The wheel holds the two packages and nothing else, and works away from the checkout with no program on PATH."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parent.parent
PACKAGES = [ROOT / "tostatic", ROOT / "runtime/tostatic_runtime"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")))
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_it_ships_the_sources_and_py_typed_alone(wheel):
    sources = {path.relative_to(package.parent).as_posix() for package in PACKAGES for path in package.rglob("*.py")}
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == sources | {f"{package.name}/py.typed" for package in PACKAGES}


def test_it_runs_the_readme_example_with_no_compiler(wheel, tmp_path):
    site, script = tmp_path / "site", tmp_path / "example.py"
    wheel.extractall(site)
    example = re.search(r"(?ms)^```python\n(.*?)^```$", (ROOT / "README.md").read_text())[1]
    script.write_text(f"{example}\nimport tostatic_runtime\nprint(ts.__file__, tostatic_runtime.__file__, sep='\\n')")
    environment = os.environ | {"PATH": "", "PYTHONPATH": str(site), "TOSTATIC_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [Path(file).parents[1] for file in done.stdout.splitlines()[-2:]] == [site, site]
    assert any((tmp_path / "cache").rglob("*.o")), "it ran as native code"
