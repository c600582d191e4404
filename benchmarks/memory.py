"""The memory of this process."""

from pathlib import Path


def peak_bytes() -> int:
    """Unlike `ru_maxrss`, it does not start from the peak of the process that started this one."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
