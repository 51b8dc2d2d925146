"""A compile worker: reads LLVM text from its parent and answers with objects, until the parent hangs up."""

import pickle
from contextlib import suppress

from tensmith.backends.llvm.optimiser import object_code


def main(descriptor: int) -> None:
    with (
        suppress(EOFError, ConnectionError),
        open(descriptor, "rb") as jobs,
        open(descriptor, "wb", closefd=False) as answers,
    ):
        while True:
            pickle.dump(object_code(*pickle.load(jobs)), answers)
            answers.flush()
