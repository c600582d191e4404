"""A program that prints the UUID of each GPU that CUDA shows it, a line each, in CUDA's order.

It initialises CUDA, so it runs in a process of its own, and needs only the standard library.
"""

import ctypes
import sys
import uuid
from typing import Any

_STUB_LIBRARY = 34  # What was loaded is only there to link against: no driver is installed.
_NO_DEVICE = 100


def device_uuids(driver: Any) -> list[uuid.UUID]:
    status = driver.cuInit(0)
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return []
    _check("cuInit", status)
    count = ctypes.c_int()
    _check("cuDeviceGetCount", driver.cuDeviceGetCount(ctypes.pointer(count)))
    # Only the second version tells the MIG instances of one GPU apart.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    found = []
    for ordinal in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        _check("cuDeviceGet", driver.cuDeviceGet(ctypes.pointer(device), ordinal))
        _check("cuDeviceGetUuid", get_uuid(raw, device))
        found.append(uuid.UUID(bytes=raw.raw))
    return found


def _check(function: str, status: int) -> None:
    if status:
        sys.exit(f"{function} returned CUDA error {status}")


def main() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    for found in device_uuids(driver):
        print(found)


if __name__ == "__main__":
    main()
