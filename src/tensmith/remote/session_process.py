"""The life of a session's process: acquire the device's resources, serve the client, release them."""

import faulthandler
import json
import os
import signal
import socket
from pathlib import Path

from tensmith.base.errors import TensmithError
from tensmith.base.target import stored_fields, target_from
from tensmith.remote.content import ContentCache
from tensmith.remote.devices import make_device
from tensmith.remote.errors import explain
from tensmith.remote.exit_stack import NamedExitStack
from tensmith.remote.folder import Folder
from tensmith.remote.launcher import READY
from tensmith.remote.served import DeviceSettings
from tensmith.remote.service import Service
from tensmith.remote.wire import DATA_LIMITS, Channel, Fields

_MAX_REPORTED = 2000  # characters of each sentence, so that the report fits in a message to the client


class _Stopped(BaseException):
    """The server has ended the session."""


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stopped


def run_session(config: Fields, connection: socket.socket, report: int) -> None:
    """Writes to the descriptor `report` when it is ready, then why it ended and what was not released."""
    faulthandler.enable()
    stack, reason = NamedExitStack(), None
    try:
        try:
            signal.signal(signal.SIGTERM, _stop)
            _serve(config, connection, stack, report)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # nothing may interrupt the releases
    except _Stopped:
        pass
    except (TensmithError, OSError, MemoryError) as error:
        reason = explain(error)[:_MAX_REPORTED]
    finally:
        failures = [failure[:_MAX_REPORTED] for failure in stack.close()]
    os.write(report, json.dumps({"reason": reason, "failures": failures}).encode())


def _serve(config: Fields, connection: socket.socket, stack: NamedExitStack, report: int) -> None:
    os.chdir(config["folder"])
    channel = Channel(connection, DATA_LIMITS)
    channel.limit_pauses(config["stall_seconds"])
    settings = config["device"] | {"target": target_from(config["device"]["target"])}
    device = make_device(DeviceSettings(**settings))
    for name, acquire in device.resources():
        stack.enter(name, acquire)
    cache = ContentCache(Path(config["cache"]), config["cache_bytes"])
    service = Service(device, Folder(Path(config["folder"]), cache))
    stack.callback("the models and tensors", service.close)
    os.write(report, READY)
    facts = {"target": stored_fields(device.settings.target), "scratchpad_bytes": device.scratchpad.size}
    channel.send(op="ready", pid=os.getpid(), threads=device.threads, **facts)
    service.serve(channel)
