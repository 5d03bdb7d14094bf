"""The exception for invalid input, and the formatting of error messages."""

import errno
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from io import TextIOWrapper

REMEDY_BY_ERRNO: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some disk space."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check its permissions."),
}
MAX_QUOTED_LENGTH = 160
INTERRUPTED_EXIT_CODE = 130


class LifelaneError(Exception):
    """Invalid input. The message names the file or parameter, the cause and the remedy."""


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return a clause that suggests the closest of `valid_names` to `name`, ignoring case."""
    spellings = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = get_close_matches(str(name).casefold(), spellings, n=1, cutoff=0)
    if not matches:
        return "there are no valid names"
    return f"the closest valid name is {spellings[matches[0]]!r}"


def sanitize_text(text: str) -> str:
    """Replace non-printable characters, such as terminal escape codes, with `?`."""
    return "".join(character if character.isprintable() else "?" for character in text)


def format_error(error: BaseException) -> str:
    """Return the message of `error` as one printable line, with a remedy for an OSError."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        prefix = f"{error.filename}: " if error.filename else ""
        text = f"{prefix}{error.strerror}. {REMEDY_BY_ERRNO.get(error.errno, 'Check the path.')}"
    return sanitize_text(" ".join(text.split()))


def summarize_error(error: BaseException) -> str:
    """Return a library's error as one line, truncated at a word boundary for quoting."""
    return textwrap.shorten(format_error(error), MAX_QUOTED_LENGTH, placeholder=" ...")


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with a one-line message instead of a traceback on a LifelaneError or an OSError."""
    if isinstance(sys.stdout, TextIOWrapper):  # the locale's encoding may not cover a class name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (LifelaneError, OSError) as error:
        sys.exit(f"error: {format_error(error)}")
    except MemoryError:
        sys.exit("error: out of memory. Use less data at once, or a machine with more memory.")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_CODE)
