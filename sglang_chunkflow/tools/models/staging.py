"""Filling a model folder so that no failure loses a file or leaves a model that seems whole."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.models.manifest import MANIFEST_FILE, read_manifest
from sglang_chunkflow.units import format_size

# Inside the folder, since that may be a mount point, or the only place the user can write.
STAGING = ".chunkflow-partial"
INDEX_FILE = "model_index.json"


def require_space(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    reclaimed = sum(path.stat().st_size for path in (folder / STAGING).rglob("*.safetensors"))
    free = shutil.disk_usage(existing).free + reclaimed
    if free < needed:
        raise ChunkFlowError(
            f"this model needs {format_size(needed)}, and the disk of {folder} has "
            f"{format_size(free)} free; choose another folder, or shrink the model with "
            "--blocks or --small-encoders"
        )


def require_empty(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ChunkFlowError(f"{folder} is a file; name a new or empty folder")
    if any(path.name not in (STAGING, "lost+found") for path in folder.iterdir()):
        present = read_manifest(folder)
        state = f"already holds {present}" if present else "is not empty"
        raise ChunkFlowError(f"{folder} {state}; name a new or empty folder")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose contents move into `folder` if the block succeeds."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / STAGING
    with _locked(folder):
        require_empty(folder)  # again: another writer may have finished in the meantime
        try:
            shutil.rmtree(staging, ignore_errors=True)  # left by a writer that was killed
            staging.mkdir()
            yield staging
            # SGLang takes the index to mean a whole model, and chunkflow the manifest.
            last = {INDEX_FILE: 1, MANIFEST_FILE: 2}
            for path in sorted(staging.iterdir(), key=lambda path: last.get(path.name, 0)):
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ChunkFlowError(
                    f"another process is writing a model to {folder}; wait for it to finish"
                ) from None
        yield
    finally:
        os.close(descriptor)
