"""The rules of docs/architecture.md, held against the source."""

import ast
import re
from pathlib import Path

import cgdev

SOURCE = Path(cgdev.__file__).parent
PAGE = Path(__file__).parents[2] / "docs/architecture.md"
VENDORS = r"(?i)nvidia|cuda|ascend|amd|gaudi|neuron"


def modules():
    for path in sorted(SOURCE.rglob("*.py")):
        top = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if not top.startswith("_") and top != "data":
            yield top, path, ast.parse(path.read_text())


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "cgdev":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("cgdev."):
            yield node.module.split(".")[1]


def test_imports_point_one_way():
    table = PAGE.read_text().partition("## Modules")[2].partition("\n## ")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    order = [name for cell in cells for name in re.findall(r"`(\w+)/?`", cell)]
    assert sorted(order) == sorted({top for top, _, _ in modules()})
    upwards = [
        f"{path.relative_to(SOURCE)} imports {name}"
        for top, path, tree in modules()
        for name in imported(tree)
        if not name.startswith("_") and order.index(name) > order.index(top)
    ]
    assert upwards == []


def test_no_code_outside_the_providers_branches_on_a_vendor():
    branches = [
        f"{path.relative_to(SOURCE)}: {ast.unparse(node)}"
        for top, path, tree in modules()
        for node in ast.walk(tree)
        if top not in ("providers", "demo") and isinstance(node, ast.Compare)
        if re.search(VENDORS, ast.unparse(node))
    ]
    assert branches == []
