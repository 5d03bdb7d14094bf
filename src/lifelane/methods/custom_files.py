"""Which files under a project's `methods/` directory a method uses, found without running them.

Importing this module does not import torch.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from lifelane.common.project import CUSTOM_METHODS_DIRECTORY, PARAMS_FILE

# Code that matches may read or import any file in the directory.
DYNAMIC_ACCESS_PATTERN = re.compile(rb"""__file__|__path__|__import__|importlib|["'/]methods\b""")
NAME_ASSIGNMENT_PATTERN = re.compile(rb"""\bname\s*(?::[^=\n]+)?=\s*["']([^"'\n]+)["']""")


class CustomMethodFiles:
    """The files under `methods/` in `project_directory`.

    There are none if it has no params.yaml: outside a project, such a directory is unrelated code.

    Attributes:
        paths: All files, sorted.
        module_paths: The top-level Python modules, which can define methods.
    """

    def __init__(self, project_directory: Path) -> None:
        self.directory = project_directory / CUSTOM_METHODS_DIRECTORY
        is_project = (project_directory / PARAMS_FILE).is_file()
        entries = self.directory.rglob("[!.]*") if is_project else ()
        self.paths = sorted(
            path for path in entries if path.is_file() and "__pycache__" not in path.parts
        )
        self.module_paths = [
            path for path in self.paths if path.suffix == ".py" and path.parent == self.directory
        ]

    def find_candidates(self, name: str) -> list[Path]:
        """Return the modules that are called `name`, or that assign it to a variable `name`."""
        return [
            path
            for path in self.module_paths
            if path.stem == name
            or name.encode() in NAME_ASSIGNMENT_PATTERN.findall(path.read_bytes())
        ]

    def find_dependencies(self, modules: list[Path]) -> list[Path]:
        """Return `modules` and all files that they can import or read, sorted."""
        visited, pending = set(), list(modules)
        while pending:
            path = pending.pop()
            if path in visited:
                continue
            visited.add(path)
            source = path.read_bytes()
            if DYNAMIC_ACCESS_PATTERN.search(source):
                return self.paths
            pending += set(_iter_import_targets(path, source)).intersection(self.paths)
        return sorted(visited)


def _iter_import_targets(path: Path, source: bytes) -> Iterator[Path]:
    """Yield every path that a relative import in `source`, the content of `path`, can load."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError, ValueError:  # importing the module reports the error
        return
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(path.parents):
            for alias in node.names:
                target = path.parents[node.level - 1]
                for part in filter(None, [*(node.module or "").split("."), alias.name]):
                    target /= part
                    yield from (target.with_name(f"{part}.py"), target / "__init__.py")
