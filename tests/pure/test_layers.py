"""The rules of docs/architecture.md, held against the source."""

import ast
import re
from pathlib import Path

import cgdev

SOURCE = Path(cgdev.__file__).parent
VENDORS = r"(?i)nvidia|cuda|ascend|amd|gaudi|neuron"


def modules():
    for path in sorted(SOURCE.rglob("*.py")):
        top = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if not top.startswith("_") and top != "data":
            yield top, path, ast.parse(path.read_text())


def test_no_code_outside_the_providers_branches_on_a_vendor():
    branches = [
        f"{path.relative_to(SOURCE)}: {ast.unparse(node)}"
        for top, path, tree in modules()
        for node in ast.walk(tree)
        if not {"providers", "demo"} & set(path.parts) and isinstance(node, ast.Compare)
        if re.search(VENDORS, ast.unparse(node))
    ]
    assert branches == []
