"""What this machine can give to workers."""

import sys
import threading
from contextlib import suppress
from pathlib import Path

import loky
import psutil
import torch

_CONTAINER = Path("/sys/fs/cgroup")


def cores() -> int:
    """Those that this process may use, within its affinity and its container's quota."""
    return int(loky.cpu_count())


def room_for_copies() -> int:
    """How many more processes fit in memory, if each grows as large as this one has ever been."""
    now, peak, free = psutil.Process().memory_info().rss, _peak(), psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or one without a limit
        free = min(free, int((_CONTAINER / "memory.max").read_text()) - now)
    return max(0, int((0.8 * free - (peak - now)) // peak))


def _peak() -> int:
    if sys.platform == "linux":  # where `getrusage` may give that of the process that started us
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    elif sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def can_fork() -> bool:
    """A copy of this process would lack its threads, and talk over its connections."""
    alone = sys.platform == "linux" and threading.active_count() == 1
    if not alone or torch.cuda.is_initialized():
        return False
    return all(0 <= socket.fd <= 2 for socket in psutil.Process().net_connections("all"))
