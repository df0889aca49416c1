"""TensorBoard's event files, written and read without torch."""

import html
import os
import re
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.util.tensor_util import make_tensor_proto

from utils.errors import writing

FILE_NAME = "events.out.tfevents.{}.onefile-rl"


def markdown_text(value: object) -> str:
    """`value` as it can stand in a table's cell without becoming markup."""
    text = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])", lambda mark: f"&#{ord(mark[0])};", text)


def markdown_table(values: Mapping[str, Any]) -> str:
    return "|param|value|\n|-|-|\n" + "\n".join(f"|{name}|{markdown_text(value)}|" for name, value in values.items())


class EventLog:
    """Appends to a run's log. `sizes`, from a checkpoint, first cuts the log back to that moment."""

    def __init__(self, run_dir: Path, first_step: int, sizes: Mapping[str, int]) -> None:
        self.path = run_dir / FILE_NAME.format(time.time_ns())
        with writing(self.path):
            for earlier in run_dir.glob(FILE_NAME.format("*")):
                if earlier.name not in sizes:
                    earlier.unlink()
                elif earlier.stat().st_size > sizes[earlier.name]:
                    os.truncate(earlier, sizes[earlier.name])
            self.file = self.path.open("wb")
        self._write(Event(file_version="brain.Event:2"))
        # A TensorBoard that is already open drops what it has read from this step on.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(Event(step=step, summary=Summary(value=entries)))

    def text(self, tag: str, markdown: str) -> None:
        metadata = create_summary_metadata(display_name=None, description=None)
        entry = Summary.Value(tag=f"{tag}/text_summary", metadata=metadata, tensor=make_tensor_proto([markdown]))
        self._write(Event(summary=Summary(value=[entry])))

    def sizes(self) -> dict[str, int]:
        """Put the log on disk, and measure it for a checkpoint."""
        with writing(self.path):
            os.fsync(self.file.fileno())
        return {path.name: path.stat().st_size for path in self.path.parent.glob(FILE_NAME.format("*"))}

    def close(self) -> None:
        with suppress(OSError):  # only after a write that has already raised
            self.file.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with writing(self.path):
            self.file.write(framed(event.SerializeToString()))
            self.file.flush()


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    times: np.ndarray  # seconds since the epoch


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)  # as TFRecord masks it


def framed(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def records(path: Path) -> Iterator[bytes]:
    """Up to the first that is damaged or incomplete."""
    content, start = b"", 0
    with suppress(FileNotFoundError):  # a run that resumes just now deletes what it logged since its checkpoint
        content = path.read_bytes()
    while (end := start + 12 + int.from_bytes(content[start : start + 8], "little")) + 4 <= len(content):
        record = content[start + 12 : end]
        if framed(record) != content[start : end + 4]:
            return
        yield record
        start = end + 4


def flaw_of(path: Path) -> str:
    """Whether the file is damaged, or only cut short, as by a kill in the middle of a write."""
    rest = path.read_bytes()[sum(len(record) + 16 for record in records(path)) :]
    is_cut = len(rest) < 12 or (
        _checksum(rest[:8]) == rest[8:12] and int.from_bytes(rest[:8], "little") + 16 > len(rest)
    )
    return "" if not rest else "cut short" if is_cut else "damaged"


def read_events(path: Path, containing: bytes) -> Iterator[Event]:
    """The sound events of one file. TensorBoard's own reader parses every event, wanted or not."""
    return (Event.FromString(record) for record in records(path) if containing in record)


def first_flags(run_dir: Path) -> dict[str, str]:
    """The table of flags with which a log begins, ours or CleanRL's."""
    for log in sorted(run_dir.glob("events.out.tfevents.*")):
        for event in read_events(log, b"hyperparameters/text_summary"):
            rows = event.summary.value[0].tensor.string_val[0].decode().splitlines()[2:]
            return {name: html.unescape(value) for name, _, value in (row[1:-1].partition("|") for row in rows)}
    return {}


def read_curve(run_dir: Path, tag: str, training_time: bool = False) -> Curve:
    """One scalar of a run, ours or CleanRL's. Where a later file repeats steps, it wins.

    With `training_time`, times count from the run's start, and leave out the pauses before it was resumed.
    """
    curve, seconds = np.zeros((0, 3)), 0.0
    for path in sorted(run_dir.glob("events.out.tfevents.*")):
        events = read_events(path, tag.encode())
        found = [
            (e.step, entry.simple_value, e.wall_time) for e in events for entry in e.summary.value if entry.tag == tag
        ]
        rows = np.array(found).reshape(-1, 3)
        if training_time and (whole := list(records(path))):
            first, last = (Event.FromString(whole[end]).wall_time for end in (0, -1))
            rows[:, 2] += seconds - first
            seconds += last - first
        if found:
            curve = np.concatenate([curve[curve[:, 0] < rows[0, 0]], rows])
    return Curve(*curve.T)
