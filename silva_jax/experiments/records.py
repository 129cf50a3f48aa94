"""Fingerprints, comparisons and safe writing of JSON records."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import pydantic_core

_SHOWN = 80


def plain(value: Any) -> Any:
    """`value` as strict JSON data, with null for NaN and infinity."""

    def convert(unknown: Any) -> Any:
        if hasattr(unknown, "tolist"):
            return unknown.tolist()
        raise TypeError(f"A {type(unknown).__name__} cannot be stored as JSON.")

    return json.loads(pydantic_core.to_json(value, inf_nan_mode="null", fallback=convert))


def fingerprint(value: Any) -> str:
    """The SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()


def fingerprint_arrays(tree: Any) -> str:
    import jax
    import numpy as np

    digest = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(tree)):
        digest.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
    return digest.hexdigest()


def write_json(path: str | os.PathLike[str], value: Any) -> None:
    """Write whole or not at all."""
    path, text = Path(path), json.dumps(plain(value), indent=1, allow_nan=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with open(partial, "w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        os.fsync(file.fileno())
    partial.replace(path)


@contextlib.contextmanager
def claim_folder(folder: Path, purpose: str) -> Iterator[None]:
    """Keep other processes from the same work here. The claim ends if this process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / f".{purpose}.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise BlockingIOError(f"Another process is working in {folder}.") from None
    with lock:
        yield


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Read a record whose `format_version` is `version`."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    check_version(record, version, path)
    return record


def check_version(record: Any, version: int, path: Path) -> None:
    found = record.get("format_version") if isinstance(record, dict) else None
    if found != version:
        raise ValueError(f"{path} has format_version {found}, and this release reads {version}.")


def differences(stored: Any, given: Any, path: str = "") -> Iterator[str]:
    """Where two pieces of JSON data differ, in words."""
    if isinstance(stored, dict) and isinstance(given, dict):
        for name in stored | given:
            inner = f"{path}.{name}" if path else name
            yield from differences(stored.get(name, "absent"), given.get(name, "absent"), inner)
    elif isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        for index, pair in enumerate(zip(stored, given, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")  # type: ignore[call-arg]
    elif stored != given:
        yield f"{path} was {_brief(stored)} and is now {_brief(given)}"


def _brief(value: Any) -> str:
    text = repr(value)
    if len(text) > _SHOWN and isinstance(value, list):
        return f"{len(value)} entries long"
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
