"""Keeps object files and tuning results on disk. A missing, damaged or read-only cache is no error.

It holds machine code, so it uses only a directory and files that belong to this user and that nobody else can write.
"""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import uuid
from pathlib import Path

logger = logging.getLogger("hf_paged")


def directory() -> Path:
    if chosen := os.environ.get("HF_PAGED_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "hf_paged"


def read(name: str) -> bytes | None:
    try:
        _check_directory(folder := directory())
        with open(folder / name, "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            stored = file.read()
    except OSError:
        return None
    content = stored[:-32]
    checksum = stored[-32:]
    return content if hashlib.sha256(content).digest() == checksum else None


def write(name: str, content: bytes) -> None:
    """Store a file atomically: other processes see all of it or none."""
    draft = directory() / f"{name}.{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        draft.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_directory(draft.parent)
        try:
            draft.touch(mode=0o600, exist_ok=False)
            draft.write_bytes(content + hashlib.sha256(content).digest())
            draft.replace(draft.with_name(name))
        finally:
            draft.unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # on Windows, these fields say nothing about who has access
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _check_directory(folder: Path) -> None:
    if not _is_private(folder.stat()):
        _warn_once(folder)
        raise PermissionError(folder)


@functools.cache
def _warn_once(folder: Path) -> None:
    logger.warning(
        "hf_paged: %s belongs to another user or others can write to it, so each process compiles the CPU kernels "
        "again. Set HF_PAGED_CACHE to a private directory.",
        folder,
    )
