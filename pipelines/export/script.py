"""Assembles an export's `detect.py` from the modules of `runtimes/`, so that it is one file."""

import ast
from collections import defaultdict
from pathlib import Path

from .. import runtimes
from ..runtimes.registry import RUNTIMES, Runtime

SHARED_MODULES = "resizing", "decoding", "postprocessing", "detector", "adapters"
RUNTIMES_DIRECTORY = Path(runtimes.__file__).parent


def assemble_script(runtime: Runtime, main_file: Path = RUNTIMES_DIRECTORY / "script.py") -> str:
    """Return the source of `main_file`, with the detector's modules and `runtime`'s inlined."""
    imports, bodies, docstring = defaultdict(set), [], ""
    names = *SHARED_MODULES, RUNTIMES[runtime].module
    for file in *(RUNTIMES_DIRECTORY / f"{name}.py" for name in names), main_file:
        source = file.read_text(encoding="utf-8")
        lines, (header, *statements) = source.splitlines(), ast.parse(source).body
        docstring, start = ast.get_source_segment(source, header), header.end_lineno or 0
        is_preamble = True  # a later import depends on the statements before it, so it stays
        for statement in statements:
            is_preamble &= isinstance(statement, ast.Import | ast.ImportFrom)
            if is_preamble:
                start = statement.end_lineno or 0
            if _is_internal_import(statement):
                for index in range(statement.lineno - 1, statement.end_lineno or 0):
                    lines[index] = None  # pyright: ignore
            elif is_preamble and isinstance(statement, ast.Import | ast.ImportFrom):
                imports[getattr(statement, "module", "")].update(map(ast.unparse, statement.names))
        bodies.append("\n".join(line for line in lines[start:] if line is not None).strip())
    imports["typing"].discard("TYPE_CHECKING")
    modules = [f"import {name}" for name in sorted(imports.pop(""))]
    future, *names = (f"from {m} import {', '.join(sorted(n))}" for m, n in sorted(imports.items()))
    preamble = "\n".join([f"{docstring}\n", f"{future}\n", *modules, *names])
    return "\n\n\n".join([f"{preamble}\n\nInputError = ValueError", *bodies]) + "\n"


def _is_internal_import(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "TYPE_CHECKING"
    return isinstance(statement, ast.ImportFrom) and statement.level > 0
