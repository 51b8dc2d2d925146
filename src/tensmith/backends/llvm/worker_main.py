"""A compile worker: reads LLVM text from its parent and answers with objects, until the parent hangs up."""

from contextlib import suppress
from multiprocessing.connection import Connection

from tensmith.backends.llvm.optimiser import object_code


def main(descriptor: int) -> None:
    with Connection(descriptor) as parent, suppress(EOFError, ConnectionError):
        while True:
            parent.send_bytes(object_code(*parent.recv()))
