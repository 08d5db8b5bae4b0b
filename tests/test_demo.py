import runpy
from pathlib import Path


def test_the_demo_reaches_95_percent_and_agrees_with_eager(capsys):
    demo = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "think_until_sure.py"))
    assert demo["main"]() >= 0.95
    assert "Eager and static agree" in capsys.readouterr().out
