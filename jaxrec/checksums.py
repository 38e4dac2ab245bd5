"""The SHA-256 manifest of a directory, in the format of `sha256sum`."""

import hashlib
from pathlib import Path

MANIFEST_NAME = "SHA256SUMS"


def write_manifest(directory: Path) -> None:
    """Writes a manifest of every file under `directory`."""
    names = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    lines = (f"{hash_file(directory / name)}  {name}\n" for name in names)
    (directory / MANIFEST_NAME).write_text("".join(lines), encoding="utf-8")


def verify_manifest(directory: Path, *required_names: str) -> None:
    """Raises `ValueError` or `OSError` if a listed file has changed, or a required file is not listed."""
    digests = read_manifest(directory)
    for name in dict.fromkeys([*required_names, *digests]):
        path = directory / name
        if ".." in Path(name).parts or Path(name).is_absolute() or not path.is_file():
            raise ValueError(f"{name} is missing")
        if digests.get(name) != hash_file(path):
            raise ValueError(f"{name} has changed since it was saved")


def read_manifest(directory: Path) -> dict[str, str]:
    """Returns the recorded digest of each file, keyed by its relative path."""
    lines = (directory / MANIFEST_NAME).read_text(encoding="utf-8").splitlines()
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
