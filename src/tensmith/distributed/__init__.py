"""Sessions: one controller drives many workers, in threads, in processes or on the hosts of a cluster."""

from tensmith.distributed.dref import DRef
from tensmith.distributed.group import Group
from tensmith.distributed.sessions import MpiSession, ProcessSession, Session, ThreadSession
from tensmith.distributed.worker import Worker, current_worker

__all__ = [
    "DRef",
    "Group",
    "MpiSession",
    "ProcessSession",
    "Session",
    "ThreadSession",
    "Worker",
    "current_worker",
]
