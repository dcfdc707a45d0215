"""Times the start of a Python that defines the model's classes, as dataclasses and as named tuples.

    python benchmarks/classes.py

Both programs are compiled beforehand, and have the fields of the classes in `cgdev.model`.
"""

from __future__ import annotations

import importlib
import pkgutil
import py_compile
import tempfile
from pathlib import Path

from rig import bare_start, clean_python, print_ratios, timed

import cgdev.model

ROUNDS = 61
STYLES = {
    "NamedTuple": ("from typing import NamedTuple", "class {}(NamedTuple):"),
    # A hook imports typing either way.
    "dataclass": ("import dataclasses, typing", "@dataclasses.dataclass(frozen=True)\nclass {}:"),
}


def model_fields() -> dict[str, tuple[str, ...]]:
    found = pkgutil.iter_modules(cgdev.model.__path__, "cgdev.model.")
    modules = [importlib.import_module(module.name) for module in found]
    members = [member for module in modules for member in vars(module).items()]
    classes = [(name, member) for name, member in members if isinstance(member, type)]
    return {name: each._fields for name, each in classes if issubclass(each, tuple)}


def compiled(source: Path, imports: str, heading: str) -> str:
    lines = [imports]
    for name, fields in model_fields().items():
        lines += [heading.format(name), *(f"    {field}: str" for field in fields)]
    source.write_text("\n".join(lines))
    return str(py_compile.compile(str(source), f"{source}c", doraise=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="cgdev-benchmark-") as scratch:
        python = clean_python(Path(scratch, "venv"))
        steps = {}
        for name, style in STYLES.items():
            command = [python, "-I", compiled(Path(scratch, f"{name}.py"), *style)]
            steps[name] = [(timed(command, {}), bare_start(python)) for _ in range(ROUNDS)]
    print("                              clock  ratio       CPU  ratio")
    print_ratios(f"{len(model_fields())} classes", steps)
