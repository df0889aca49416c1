"""A report's folder, in which it replaces only what an earlier report wrote."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from utils import folder
from utils.errors import UserError, writing

MANIFEST = ".rl-report.json"  # the checksums of its files, by name


@contextmanager
def replacing_own(out: Path) -> Iterator[Path]:
    """Gives a folder to write into. Its files then take the place of the earlier report's in `out`."""
    with tempfile.TemporaryDirectory() as scratch, writing(out, "choose another --out"):
        yield Path(scratch)
        new = {file.name: file.read_bytes() for file in sorted(Path(scratch).iterdir())}
        written = folder.read_json(out / MANIFEST) or {}
        present = [file for file in out.glob("*") if file.name in written and file.is_file()]
        own = {file.name for file in present if folder.checksum(file.read_bytes()) in written[file.name]}
        for name in (name for name in new if name not in own and os.path.lexists(out / name)):
            raise UserError(f"{out / name} is not as rl-report wrote it; move it, or choose another --out")
        out.mkdir(parents=True, exist_ok=True)
        sums = {name: [folder.checksum(content)] for name, content in new.items()}
        # First, and beside the earlier ones, so that a kill in between leaves no file unclaimed.
        folder.write_json(out / MANIFEST, written | {name: sums[name] + written.get(name, []) for name in new})
        for name, content in new.items():
            folder.write_bytes(out / name, content)
        for name in own - new.keys():  # it would pass for this report's
            (out / name).unlink()
        folder.write_json(out / MANIFEST, sums)
