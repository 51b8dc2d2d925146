"""The tracker's state: which devices there are, and who gets the next free one."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class DeviceEntry:
    """A registered device. Its server says who holds it: the tracker only makes offers."""

    identity: str
    key: str
    address: str
    target: str
    holder: str | None = None
    held_since: float = 0.0
    offered_to: "LeaseRequest | None" = None


@dataclass(eq=False)
class LeaseRequest:
    key: str
    client: str
    priority: int
    notify: Callable[[], object]
    arrival: int = field(default_factory=itertools.count().__next__)
    since: float = field(default_factory=time.monotonic)
    offer: DeviceEntry | None = None
    unreachable: set[DeviceEntry] = field(default_factory=set)


class DevicePool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._devices: dict[str, DeviceEntry] = {}
        self._requests: list[LeaseRequest] = []  # in the order of service
        self._keys: set[str] = set()  # a key stays known while its devices reboot

    def add(self, device: DeviceEntry) -> None:
        """This replaces an earlier registration of the same server, whose loss may not be noticed yet."""
        with self._changing():
            self._devices[device.identity] = device
            self._keys.add(device.key)

    def remove(self, device: DeviceEntry) -> None:
        with self._changing():
            if self._devices.get(device.identity) is device:
                del self._devices[device.identity]

    def report(self, device: DeviceEntry, holder: str | None, held_seconds: float) -> None:
        with self._changing():
            device.holder, device.held_since = holder, time.monotonic() - held_seconds
            if holder is not None:
                device.offered_to = None

    def enqueue(self, request: LeaseRequest) -> None:
        with self._changing():
            self._requests.append(request)
            self._requests.sort(key=lambda each: (-each.priority, each.arrival))

    def decline(self, request: LeaseRequest, unreachable: bool) -> None:
        """The request keeps its place in the queue."""
        with self._changing():
            if unreachable and request.offer:
                request.unreachable.add(request.offer)
            _withdraw_offer(request)

    def dequeue(self, request: LeaseRequest) -> None:
        with self._changing():
            self._requests.remove(request)
            _withdraw_offer(request)

    def known_keys(self) -> list[str]:
        with self._lock:
            return sorted(self._keys)

    def devices(self, key: str) -> list[DeviceEntry]:
        with self._lock:
            return [device for device in self._devices.values() if device.key == key]

    def ahead_of(self, request: LeaseRequest) -> int:
        with self._lock:
            earlier = self._requests[: self._requests.index(request)]
            return sum(each.key == request.key and each.offer is None for each in earlier)

    def status(self) -> dict[str, list[dict[str, Any]]]:
        with self._lock:
            now = time.monotonic()
            devices = [
                {
                    "key": each.key,
                    "address": each.address,
                    "target": each.target,
                    "holder": each.holder,
                    "held_seconds": None if each.holder is None else now - each.held_since,
                }
                for each in sorted(self._devices.values(), key=lambda each: (each.key, each.address))
            ]
            queue = [
                {
                    "key": each.key,
                    "client": each.client,
                    "priority": each.priority,
                    "waited_seconds": now - each.since,
                }
                for each in self._requests
                if each.offer is None
            ]
            return {"devices": devices, "queue": queue}

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            for device in self._devices.values():
                if device.holder is None and device.offered_to is None:
                    self._offer(device)

    def _offer(self, device: DeviceEntry) -> None:
        for request in self._requests:
            if request.key == device.key and request.offer is None and device not in request.unreachable:
                request.offer, device.offered_to = device, request
                request.notify()
                return


def _withdraw_offer(request: LeaseRequest) -> None:
    if request.offer and request.offer.offered_to is request:
        request.offer.offered_to = None
    request.offer = None
