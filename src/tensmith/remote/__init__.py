"""Borrow a device over the network, and run models on it."""

from tensmith.remote.client import connect, request, status
from tensmith.remote.handles import RemoteTensor
from tensmith.remote.model import RemoteFunction, RemoteModel
from tensmith.remote.security import Tls
from tensmith.remote.server import Server
from tensmith.remote.session import Session
from tensmith.remote.tracker import Tracker

__all__ = [
    "RemoteFunction",
    "RemoteModel",
    "RemoteTensor",
    "Server",
    "Session",
    "Tls",
    "Tracker",
    "connect",
    "request",
    "status",
]
