"""Arrays that live outside the CPU's memory, and how an op runs on them: by a kernel there, or else on the CPU."""

from .array import DeviceArray, placed
from .choice import FallbackWarning
from .device import Device, DeviceError, device_holding, find_device, is_device_object, mixed_devices, public_name
from .storage import device_of, on_host, shares_memory

__all__ = [
    "Device",
    "DeviceArray",
    "DeviceError",
    "FallbackWarning",
    "device_holding",
    "device_of",
    "find_device",
    "is_device_object",
    "mixed_devices",
    "on_host",
    "placed",
    "public_name",
    "shares_memory",
]
