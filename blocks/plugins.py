"""Plugins: Python files that add entries to the registries of `lpsearch.blocks`."""

import ast
import hashlib
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path

from .config import Candidate, Choice
from .errors import InputError

_digests: dict[str, str] = {}  # of the code of each block from a plugin, by "KEY=NAME"
_executed: dict[Path, tuple[bytes, dict[str, object]]] = {}  # each file's source and globals


def load_plugins(files: Iterable[str | Path]) -> None:
    """Execute each of the plugin `files`, unless this process has executed the same content.

    Raises:
        InputError: If a file cannot be read, or raises an exception.
    """
    for file in (Path(file).resolve() for file in files):
        try:
            _run_plugin(file, file.read_bytes())
        except Exception as error:
            message = f"The plugin {file} failed: {type(error).__name__}: {error}"
            raise InputError(message) from error


def get_block_digests(candidate: Candidate) -> dict[str, str]:
    """Return a hash of the code of each plugin block of `candidate`, by "KEY=NAME"."""
    blocks = _format_choices(candidate.config.items())
    return {block: _digests[block] for block in blocks if block in _digests}


def check_block_digests(digests: Mapping[str, str], model: object) -> None:
    """Raise `InputError` if a loaded block differs from the `digests` that `model` trained with."""
    for block, digest in digests.items():
        if _digests.get(block, digest) != digest:
            raise InputError(
                f"The plugin's code for {block} has changed since {model} was trained. Restore "
                "that code, or train the new code under another --name or --out."
            )


def check_importable(choices: Iterable[tuple[str, Choice]]) -> None:
    """Raise `InputError` if a (key, value) of `choices` is a block of the calling script."""
    entries = _get_entries()
    for block in _format_choices(choices):
        if getattr(entries.get(block), "__module__", None) == "__main__":
            raise InputError(
                f"{block} is defined in the calling script, which worker processes do not run. "
                "Move it to a file, and list that in Config(plugins=...)."
            )


def compute_block_digest(source: bytes, name: str) -> str:
    """Hash the top-level statements of `source` that quote `name`, and the definitions they use.

    If none quotes it, the hash covers all. Imports, comments and docstrings never count.
    """
    module = ast.parse(source)
    for node in ast.walk(module):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    statements = [s for s in module.body if not isinstance(s, ast.Import | ast.ImportFrom)]
    selected, pending = set(), [s for s in statements if repr(name) in ast.unparse(s)] or statements
    while pending:
        selected.update(pending)
        used = {node.id for s in pending for node in ast.walk(s) if isinstance(node, ast.Name)}
        pending = [s for s in statements if s not in selected and used & _get_bound_names(s)]
    code = "\n".join(ast.unparse(statement) for statement in statements if statement in selected)
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def _get_bound_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


def _format_choices(choices: Iterable[tuple[str, Choice]]) -> list[str]:
    return [f"{key}={value}" for key, value in choices]


def _get_entries() -> dict[str, object]:
    from . import ATTENTION, BACKBONES, HEADS, LOSSES, NECKS  # these import torch

    registries = {
        "backbone": BACKBONES,
        "attention": ATTENTION,
        "neck": NECKS,
        "head": HEADS,
        "loss": LOSSES,
    }
    return {f"{k}={name}": e for k, entries in registries.items() for name, e in entries.items()}


def _run_plugin(file: Path, source: bytes) -> None:
    if file in _executed and _executed[file][0] == source:
        return
    previous = _get_entries()
    _executed[file] = source, runpy.run_path(str(file))
    for block, entry in _get_entries().items():
        if entry is not previous.get(block):
            _digests[block] = compute_block_digest(source, block.partition("=")[2])
