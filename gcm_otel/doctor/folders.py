"""Whether a folder can be written, found out without leaving anything in it."""

import os
import tempfile
from pathlib import Path

from gcm_otel.doctor.model import Finding, Result


def examine_folder(check: str, folder: Path, setting: str) -> Finding:
    """One that is missing will be made, so its nearest parent is tried."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(bytes(1 << 16))
            os.fsync(file.fileno())
    except OSError as error:
        remedy = f"Make it a folder that this user can write, with free space, or set `{setting}`."
        return Finding(check, Result.GAP, f"cannot write in {nearest}: {error.strerror}", remedy)
    return Finding(
        check, Result.OK, f"{folder} can be {'written' if nearest == folder else 'made'}"
    )
