"""What this machine offers. It is here, in the lowest layer, because the envs need it too."""

import psutil


def usable_cores() -> list[int]:
    process = psutil.Process()
    return process.cpu_affinity() if hasattr(process, "cpu_affinity") else list(range(psutil.cpu_count() or 1))
