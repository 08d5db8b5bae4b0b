import ast
from collections import Counter
from pathlib import Path

import tostatic
import tostatic_runtime


def test_no_two_classes_share_a_name():
    files = [path for package in (tostatic, tostatic_runtime) for path in Path(package.__file__).parent.rglob("*.py")]
    trees = (ast.parse(path.read_text()) for path in files)
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 200 and [name for name, count in names.items() if count > 1] == []
