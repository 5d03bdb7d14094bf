"""Path resolution that tolerates paths from other machines and never leaves the dataset root."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from lifelane.common.documents import MAX_DEPTH
from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name, make_natural_sort_key
from lifelane.formats.naming import IMAGE_SUFFIXES, get_suffix, is_layout_name, is_system_file

# Files that may accompany the single directory of an extracted archive.
PACKAGING_PATTERN = re.compile(r"readme.*|licen[cs]e.*|.*\.(zip|md)", re.IGNORECASE)
LABEL_STUDIO_PATH_PREFIX = "/local-files/?d="


def normalize_path(path: str) -> str:
    """Return `path` in Unicode NFC, with forward slashes and no surrounding whitespace."""
    return unicodedata.normalize("NFC", path).strip().replace("\\", "/")


def split_reference(reference: str) -> list[str]:
    """Return the components of a POSIX path, Windows path or URL."""
    path = normalize_path(reference)
    if LABEL_STUDIO_PATH_PREFIX in path:
        path = normalize_path(unquote(path.partition(LABEL_STUDIO_PATH_PREFIX)[2]))
    elif "://" in path:
        path = unquote(path.partition("?")[0])
    return posixpath.normpath(path).split("/")[-MAX_DEPTH:]


def get_frame_name(path: Path, base: Path) -> str:
    """Return the normalized path of `path` relative to `base`."""
    if path.is_relative_to(base):
        return normalize_path(str(path.relative_to(base)))
    return normalize_path(os.path.relpath(path, base))


def validate_utf8_path(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        escaped_path = os.fsencode(path).decode(errors="backslashreplace")
        raise LifelaneError(f"the file name {escaped_path} is not UTF-8. Rename it.") from None


class _Listing(NamedTuple):
    actual_names: dict[str, str]  # keyed by both the exact and the casefolded name
    directories: set[str]
    symlinks: set[str]


class DatasetDirectory:
    """A cached view of the files below a dataset's root.

    Lookups ignore case, Unicode normalization and the path separator. Methods that return paths
    raise `LifelaneError` for a symbolic link whose target is outside the root.

    Attributes:
        root: The dataset's root directory, `data.root`.
        known_classes: The casefolded class names of earlier exports.
        unused_paths: The candidates that layout detection rejected.
    """

    def __init__(self, root: Path, known_classes: Iterable[str] = ()) -> None:
        if not root.is_dir():
            raise LifelaneError(f"{root} is not a directory. Set data.root to the dataset's root.")
        self.root = root
        self.known_classes = set(map(casefold_name, known_classes))
        self.unused_paths: list[Path] = []
        self._real_root = root.resolve()
        self._listing_cache: dict[Path, _Listing] = {}
        self._walk_cache: dict[Path, list[Path]] = {}
        self._file_cache: dict[tuple[Path, frozenset[str]], list[Path]] = {}
        self._parent_cache: dict[tuple[str | Path, ...], list[Path]] = {}

    @cached_property
    def wrappers(self) -> list[Path]:
        """The root, followed by each nested directory that is the only entry of its parent."""
        wrappers = [self.root]
        while len(wrappers) < MAX_DEPTH:
            parent = wrappers[-1]
            names = list(filterfalse(PACKAGING_PATTERN.fullmatch, self._list_names(parent)))
            listing = self._get_listing(parent)
            if len(names) != 1 or names[0] not in listing.directories - listing.symlinks:
                break
            if is_layout_name(names[0]) or casefold_name(names[0]) in self.known_classes:
                break
            wrappers.append(parent / names[0])
        return wrappers

    @property
    def layout_root(self) -> Path:
        """The innermost wrapper directory, to which the layout parameters are relative."""
        return self.wrappers[-1]

    def find_path(self, name: str, base: Path) -> Path:
        """Return the relative path `name` below `base`, as spelled on disk. It may not exist."""
        return self._join_parts(base, split_reference(name))

    def find_sidecar(self, image: Path, suffix: str, parents: Iterable[Path]) -> Path | None:
        """Return a.jpg.txt or a.txt for `image` a.jpg and `suffix` .txt, searching `parents`."""
        names = (image.name + suffix, image.stem + suffix)
        paths = (self._find_child(parent, name) for parent in parents for name in names)
        return next(filter(os.path.isfile, paths), None)

    def resolve_parameter(self, value: str) -> Path:
        """Return the path for the `value` of a layout parameter. It may not exist.

        The stem `val` also matches `valid` and `validation`.
        """
        if relative_path := self._strip_root(value):
            return self.find_path(relative_path, self.root)
        if value == ".":
            return self.layout_root
        stem, dot, suffix = value.partition(".")
        aliases = ("val", "valid", "validation") if stem == "val" else (stem,)
        names = [alias + dot + suffix for alias in aliases]
        candidates = [self.find_path(name, base) for base in self.wrappers for name in names]
        return next(filter(os.path.exists, candidates), candidates[0])

    def format_parameter(self, path: Path) -> str:
        """Return the value that `resolve_parameter` maps to `path`.

        It omits the wrapper directories, so it stays valid if they are renamed.
        """
        if path.is_relative_to(self.layout_root):
            return path.relative_to(self.layout_root).as_posix()
        return "."

    def resolve_reference(self, reference: str, *bases: Path) -> Path:
        """Return the path for a `reference` in an annotation file. It may not exist.

        The reference may come from another machine, so it is matched by its longest trailing part
        whose directory exists in one of `bases`. If there is none, its last component is looked
        up in the first base.
        """
        relative_path = self._strip_root(reference)
        if relative_path and os.path.exists(path := self.find_path(relative_path, self.root)):
            return path
        *parent_parts, name = split_reference(reference)
        key: tuple[str | Path, ...] = (*parent_parts, *bases)
        if key not in self._parent_cache:
            self._parent_cache[key] = self._match_directories(parent_parts, bases)
        candidates = [self._find_child(parent, name) for parent in self._parent_cache[key]]
        return next(filter(os.path.exists, candidates), candidates[0])

    def resolve_references(
        self, references: Iterable[str], source_file: Path, *bases: Path
    ) -> list[Path]:
        """Resolve the `references` in `source_file`; raise if distinct ones match the same file."""
        paths = []
        first_references: dict[Path, str] = {}
        for reference in references:
            path = self.resolve_reference(reference, *bases)
            first = first_references.setdefault(path, reference)
            validate_same_image(first, reference, path, source_file)
            paths.append(path)
        return paths

    def get_naming_base(self, image_directory: Path) -> Path:
        """Return the directory to which the frame names in `image_directory` are relative.

        Names include the wrapper directories: a wrapper may gain siblings as the dataset grows,
        and that must not rename existing frames.
        """
        return self.root if image_directory == self.layout_root else image_directory

    def list_subdirectories(self, directory: Path) -> list[str]:
        """Return the sorted names of the subdirectories of `directory`, except hidden ones."""
        names = self._get_listing(directory).directories
        return sorted(name for name in names if not is_system_file(name))

    def list_all_files(self, directory: Path) -> list[Path]:
        """Return every file below `directory` once, in natural sort order."""
        if directory not in self._walk_cache:
            paths = self._walk_tree(directory, directory.resolve(), visited=set())
            self._walk_cache[directory] = list(paths)
        return self._walk_cache[directory]

    def list_files(self, suffixes: Collection[str], directory: Path | None = None) -> list[Path]:
        """Return the files with one of `suffixes` below `directory` (default: the root)."""
        directory = directory or self.root
        key = (directory, frozenset(suffixes))
        if key not in self._file_cache:
            all_paths = self.list_all_files(directory)
            paths = [path for path in all_paths if get_suffix(path) in suffixes]
            self._file_cache[key] = [self._validate_symlink(path) for path in paths]
        return list(self._file_cache[key])

    def list_images(self, directory: Path | None = None) -> list[Path]:
        return self.list_files(IMAGE_SUFFIXES, directory)

    def _strip_root(self, reference: str) -> str | None:
        """Return an absolute `reference` relative to the root, or None if it is not below it."""
        path = normalize_path(reference)
        if path.startswith("/"):
            for root in map(normalize_path, (os.path.abspath(self.root), str(self._real_root))):
                if f"{path}/".startswith(f"{root}/"):
                    return f".{path.removeprefix(root)}"
        return None

    def _match_directories(self, parts: list[str], bases: Sequence[Path]) -> list[Path]:
        """Return the directories in `bases` that match the longest trailing run of `parts`."""
        directories: list[Path] = []
        for start in range(len(parts)):
            candidates = (self._join_parts(base, parts[start:]) for base in bases)
            matches = list(filter(os.path.isdir, candidates))
            directories += matches
            # Stop at the first existing directory: a shorter match would be a different file.
            if matches and parts[start] != "..":
                return directories
        return directories + list(bases[:1] if parts else bases)

    def _join_parts(self, path: Path, parts: Iterable[str]) -> Path:
        for part in parts:
            path = self._find_child(path, part)
        return path

    def _find_child(self, directory: Path, name: str) -> Path:
        if name == "..":
            return directory if directory == self.root else directory.parent
        actual_names = self._get_listing(directory).actual_names
        if actual_name := actual_names.get(name) or actual_names.get(casefold_name(name)):
            return self._validate_symlink(directory / actual_name)
        return directory / name

    def _validate_symlink(self, path: Path) -> Path:
        """Return `path`, unless it is a symbolic link out of the root and the DVC cache."""
        if path.name not in self._get_listing(path.parent).symlinks:
            return path
        is_inside = Path(os.path.realpath(path)).is_relative_to
        if not (is_inside(self._real_root) or is_inside(_find_dvc_cache(Path.cwd()))):
            raise LifelaneError(
                f"the symbolic link {path} points outside the dataset directory {self.root}. "
                "Replace it with a copy or a hard link."
            )
        return path

    def _walk_tree(self, directory: Path, real_start: Path, visited: set[Path]) -> Iterator[Path]:
        if len(directory.parts) > len(self.root.parts) + MAX_DEPTH:
            raise LifelaneError(
                f"{self.root}: the directory nesting depth exceeds {MAX_DEPTH}. Flatten the tree."
            )
        listing = self._get_listing(directory)
        names = self._list_names(directory)
        for name in sorted(names, key=lambda name: (make_natural_sort_key(name), name)):
            path = directory / name
            validate_utf8_path(path)
            if name not in listing.directories:
                yield path
                continue
            target = self._validate_symlink(path).resolve()
            # Following a link into the walked tree or above it would list files twice.
            overlaps_tree = target.is_relative_to(real_start) or real_start.is_relative_to(target)
            if target not in visited and not (name in listing.symlinks and overlaps_tree):
                visited.add(target)
                yield from self._walk_tree(path, real_start, visited)

    def _list_names(self, directory: Path) -> set[str]:
        names = self._get_listing(directory).actual_names.values()
        return {name for name in names if not is_system_file(name)}

    def _get_listing(self, directory: Path) -> _Listing:
        if directory not in self._listing_cache:
            entries = list(os.scandir(directory)) if os.path.isdir(directory) else []
            names = sorted(entry.name for entry in entries)
            self._listing_cache[directory] = _Listing(
                {casefold_name(name): name for name in names} | {name: name for name in names},
                {entry.name for entry in entries if _is_directory(entry)},
                {entry.name for entry in entries if entry.is_symlink()},
            )
        return self._listing_cache[directory]


def _is_directory(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises for a symbolic link loop; os.path.isdir returns False.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def validate_same_image(first: str, second: str, path: Path, source_file: Path) -> None:
    """Raise if two references to `path`, aligned at their ends, differ in a directory."""
    if first == second:
        return
    first_parents, second_parents = (split_reference(item)[-2::-1] for item in (first, second))
    pairs = zip(first_parents, second_parents, strict=False)
    if any(casefold_name(a) != casefold_name(b) for a, b in pairs) and os.path.exists(path):
        raise LifelaneError(
            f"{source_file}: {first} and {second} both resolve to {path}. "
            "Move each image to the directory in its path."
        )


@cache
def _find_dvc_cache(project_directory: Path) -> Path:
    """Return the project's DVC cache, into which `cache.type: symlink` links tracked files."""
    from dvc.config import Config  # deferred, because few datasets have links

    dvc_directory = project_directory / ".dvc"
    cache_config = Config(str(dvc_directory))["cache"] if dvc_directory.is_dir() else {}
    return Path(cache_config.get("dir") or dvc_directory / "cache").resolve()
