"""What a script needs beside its maths: flags, the run, buffers and normalisers."""

from utils.buffer import Batch, ReplayBuffer, join
from utils.compiling import jit
from utils.errors import UserError, importing_extra, warn
from utils.flags import RunArgs
from utils.run import Run

__all__ = [
    "Batch",
    "ReplayBuffer",
    "Run",
    "RunArgs",
    "UserError",
    "importing_extra",
    "jit",
    "join",
    "warn",
]
