"""Simulate a kill before each file system mutation of a command.

An injected exception would run the command's `finally` blocks, which a kill does not. So the
command runs once, and the project is copied before each mutation.
"""

import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

MUTATION_EVENTS = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}
# The contents of these directories do not distinguish two states, to bound their number.
OPAQUE_PATTERN = re.compile(r"\.git|\.dvc|.*\.partial")

_listeners = []


def _dispatch_event(event, arguments):
    if not _listeners:
        return
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write or event in MUTATION_EVENTS:
        listener = _listeners.pop()  # its own writes are not the command's
        try:
            listener(arguments[0] if is_write and arguments[2] & os.O_TRUNC else None)
        finally:
            _listeners.append(listener)


@cache
def _install_audit_hook():
    sys.addaudithook(_dispatch_event)  # it cannot be removed


def _describe_state(directory):
    entries = set()
    for parent, directories, filenames in os.walk(directory):
        for name in filter(OPAQUE_PATTERN.fullmatch, directories.copy()):
            directories.remove(name)
            entries.add((parent, name))
        for name in filenames:
            if not name.endswith((".partial", ".lock")):
                entries.add((parent, name, os.stat(os.path.join(parent, name)).st_mtime_ns))
    return frozenset(entries)


def record_crash_states(run_command, output_directory):
    """Call `run_command`, and return a copy of the working directory for each state it passes."""
    project, copies = Path.cwd(), {}

    def copy_state(truncated_path):
        path = Path(truncated_path).absolute() if isinstance(truncated_path, str) else Path("/")
        parts = path.relative_to(project).parts if path.is_relative_to(project) else ()
        if any(map(OPAQUE_PATTERN.fullmatch, parts)):
            parts = ()
        for truncated in ((), parts):  # before the mutation, and after an `open` without a write
            if (state := (_describe_state(project), truncated)) not in copies:
                copies[state] = copy = output_directory / str(len(copies))
                shutil.copytree(project, copy)
                if truncated and copy.joinpath(*truncated).parent.is_dir():
                    copy.joinpath(*truncated).write_bytes(b"")

    _install_audit_hook()
    _listeners.append(copy_state)
    try:
        run_command()
    finally:
        _listeners.clear()
    return list(copies.values())
