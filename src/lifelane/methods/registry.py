"""Look up method classes by name: the built-in ones, and a project's custom ones.

Importing this module does not import torch.
"""

import atexit
import gc
import hashlib
import importlib
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from lifelane.common.config import Section
from lifelane.common.errors import LifelaneError, format_error
from lifelane.methods.custom_files import CustomMethodFiles
from lifelane.methods.params import METHOD_SCHEMAS

if TYPE_CHECKING:
    from lifelane.learn.algorithm import Algorithm

type MethodClass = type[Algorithm[Section]]

BUILTIN_REFERENCES = {
    "finetune": "lifelane.learn.method:Method",
    "replay": "lifelane.methods.replay:Replay",
    "joint": "lifelane.methods.joint:Joint",
    "cwr": "lifelane.methods.cwr:Cwr",
    "cwr_replay": "lifelane.methods.cwr_replay:CwrReplay",
    "lwf": "lifelane.methods.lwf:Lwf",
    "icarl": "lifelane.methods.icarl:Icarl",
    "eeil": "lifelane.methods.eeil:Eeil",
    "bic": "lifelane.methods.bic:Bic",
    "lucir": "lifelane.methods.lucir:Lucir",
    "der": "lifelane.methods.der:Der",
    "er_ace": "lifelane.methods.er_ace:ErAce",
    "ewc": "lifelane.methods.ewc:Ewc",
    "wa": "lifelane.methods.wa:WeightAligning",
    "mir": "lifelane.methods.mir:Mir",
    "adjusted_replay": "lifelane.methods.adjusted_replay:AdjustedReplay",
    "feature_replay": "lifelane.methods.feature_replay:FeatureReplay",
    "slda": "lifelane.methods.slda:Slda",
    "ranpac": "lifelane.methods.ranpac:Ranpac",
}


class LazyMethodRegistry(Mapping[str, MethodClass]):
    """A mapping from method name to class that imports only the modules that a lookup needs.

    An error in one custom method therefore affects no other method.

    Args:
        files: A project's custom methods, or None for the built-in methods alone.
    """

    def __init__(self, files: CustomMethodFiles | None = None) -> None:
        self._files = files

    def __getitem__(self, name: str) -> MethodClass:
        """Return the class of the method `name`.

        Raises:
            KeyError: If there is no such method.
            LifelaneError: If its module cannot be imported, or two methods have this name.
        """
        classes = []
        if name in BUILTIN_REFERENCES:
            classes.append(pkgutil.resolve_name(BUILTIN_REFERENCES[name]))
        for path in self._find_candidates(name):
            if method_class := self._import_methods(path).get(name):
                if classes:
                    raise LifelaneError(
                        f"{path}: duplicate method name {name!r}. "
                        "Rename the file, or set a unique `name` in the class."
                    )
                classes.append(method_class)
        # A class can compute its name, which only importing its module reveals.
        return classes[0] if classes else self._import_all_methods()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(BUILTIN_REFERENCES | self._import_all_methods())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        is_declared = name in BUILTIN_REFERENCES or self._find_candidates(str(name))
        return bool(is_declared) or name in self._import_all_methods()

    def get_builtin_schema(self, name: str) -> type[Section] | None:
        """Return the schema of a built-in method's options, or None for any other `name`."""
        return METHOD_SCHEMAS.get(name)

    def list_used_files(self, name: str) -> list[Path]:
        """Return the files under `methods/` that the results of the method `name` depend on."""
        if self._files is None:
            return []
        candidates = self._find_candidates(name)
        if candidates or name in BUILTIN_REFERENCES:
            return self._files.find_dependencies(candidates)
        return self._files.paths

    def _find_candidates(self, name: str) -> list[Path]:
        return self._files.find_candidates(name) if self._files else []

    def _import_methods(self, path: Path) -> dict[str, MethodClass]:
        assert self._files is not None
        return _find_method_classes(_import_custom_module(path, self._files.paths), path)

    def _import_all_methods(self) -> dict[str, MethodClass]:
        """Return the methods of all custom modules that can be imported."""
        methods: dict[str, MethodClass] = {}
        for path in self._files.module_paths if self._files else ():
            with suppress(LifelaneError):
                methods |= self._import_methods(path)
        return methods


METHODS = LazyMethodRegistry()


def load_methods(project_directory: Path) -> LazyMethodRegistry:
    """Return a registry of the built-in methods and of those in the project's `methods/`."""
    return LazyMethodRegistry(CustomMethodFiles(project_directory))


def _import_custom_module(path: Path, package_files: list[Path]) -> ModuleType:
    """Import `path` as a submodule of a synthetic package, so that relative imports work.

    The package name contains a digest of `package_files`, so an edit causes a new import.
    """
    directory = str(path.parent.absolute())
    digest = hashlib.sha256(directory.encode())
    for file in package_files:
        digest.update(file.read_bytes())
    package_name = f"custom_methods_{digest.hexdigest()[:12]}"
    if package_name not in sys.modules:
        sys.modules[package_name] = ModuleType(package_name)
        sys.modules[package_name].__path__ = [directory]
        importlib.invalidate_caches()
        atexit.register(gc.unfreeze)  # a frozen module's open files would never be flushed
    try:
        return importlib.import_module(f"{package_name}.{path.stem}")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if Path(frame.filename) == path.absolute()]
        location = f"{path}, line {line_numbers[-1]}" if line_numbers else path
        raise LifelaneError(
            f"{location}: {type(error).__name__}: {format_error(error)}. "
            "Fix the error in this file."
        ) from None


def _find_method_classes(module: ModuleType, path: Path) -> dict[str, MethodClass]:
    """Return the method classes that `module` defines and that set `name`, by that name.

    If none sets `name`, return the last one under the file's stem, unless that starts with `_`.
    """
    from lifelane.learn.algorithm import Algorithm  # imports torch

    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Algorithm)
        if value.__module__ == module.__name__
    ]
    named_classes = {vars(cls)["name"]: cls for cls in classes if "name" in vars(cls)}
    if named_classes or not classes or path.name.startswith("_"):
        return named_classes
    return {path.stem: classes[-1]}
