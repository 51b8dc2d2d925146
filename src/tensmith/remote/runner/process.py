"""The running runner: its commands, and the device's memory."""

import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.backends.cpu.host.runner import COMMAND_WORDS, GREETING, Command
from tensmith.backends.cpu.host.sources import feature_list
from tensmith.base.errors import InputError
from tensmith.base.os.processes import describe_exit
from tensmith.remote.errors import DeviceLost
from tensmith.remote.runner.launch import command_and_input, runner_program
from tensmith.runtime.device import Refusal

_COMMAND, _REPLY = struct.Struct(f"<{COMMAND_WORDS}q"), struct.Struct("<qq")
_MAX_REFUSAL_BYTES = 1024
_EXIT_SECONDS = 2


class Runner:
    """Commands that have no reply are sent along with the next that has one."""

    def __init__(self, runner: str, architecture: str) -> None:
        self.is_in_step = True  # not after an exchange was cut short
        program = Path(".runner").absolute()
        try:
            program.write_bytes(runner_program(architecture))
            program.chmod(0o700)
            command, first_input = command_and_input(runner, program)
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self._process.stdin is not None and self._process.stdout is not None
            self._input, self._output = self._process.stdin, self._process.stdout
            self._greet(first_input)
        except OSError as error:
            raise DeviceLost(f"cannot start the runner: {error}") from error
        finally:
            program.unlink(missing_ok=True)

    def tell(self, command: Command, *operands: int, data: bytes | memoryview = b"") -> None:
        if self.is_in_step:  # otherwise this is part of a release, which the runner's exit takes care of
            with self._exchange():
                self._input.write(
                    _COMMAND.pack(command, *operands, *[0] * (COMMAND_WORDS - 1 - len(operands)))
                )
                self._input.write(data)

    def ask(self, command: Command, *operands: int, data: bytes = b"") -> tuple[int, str]:
        """The reply, and the runner's words if it refused something."""
        self.tell(command, *operands, data=data)
        with self._exchange():
            value, length = _REPLY.unpack(self._receive(bytearray(_REPLY.size)))
            if not 0 <= length <= _MAX_REFUSAL_BYTES:
                raise DeviceLost("something other than the runner wrote to its standard output")
            return value, self._receive(bytearray(length)).decode(errors="replace")

    def obtain(self, what: str | None, command: Command, *operands: int) -> int:
        """With no `what`, the driver will say what the memory was for."""
        address, refusal = self.ask(command, *operands)
        if not address:
            raise InputError(f"the device has no room for {what}: {refusal}") if what else Refusal(refusal)
        return address

    def cpu_problem(self, features: Sequence[str], vector_bytes: int) -> str:
        """Why the device cannot run such code, or nothing."""
        names = feature_list(features).encode()
        return self.ask(Command.CHECK, len(names), vector_bytes, data=names)[1]

    def allocate(self, size: int, what: str | None) -> int:
        return self.obtain(what, Command.ALLOCATE, min(size, 2**63 - 1))

    def free(self, address: int) -> None:
        self.tell(Command.FREE, address)

    def write(self, address: int, data: NDArray[Any] | memoryview) -> None:
        view = data if isinstance(data, memoryview) else _bytes_of(np.ascontiguousarray(data))
        self.tell(Command.WRITE, address, len(view), data=view)

    def write_words(self, address: int, words: Sequence[int]) -> None:
        self.write(address, np.array(words, np.int64))

    def read(self, address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        self.tell(Command.READ, address, array.nbytes)
        with self._exchange():
            self._receive(_bytes_of(array))
        return array

    def read_words(self, address: int, count: int) -> list[int]:
        words: list[int] = self.read(address, (count,), np.dtype(np.int64)).tolist()
        return words

    def close(self) -> None:
        """The runner exits at the end of its input, even in the middle of a run."""
        if not self.is_in_step:
            self._process.kill()  # what is left to send could block
        self.is_in_step = False
        with suppress(OSError):
            self._input.close()
        self._output.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _greet(self, first_input: bytes) -> None:
        try:
            with self._exchange():
                self._input.write(first_input)
                if (heard := self._receive(bytearray(len(GREETING)))) != GREETING.encode():
                    raise DeviceLost(
                        f"the runner's command wrote {bytes(heard)!r} in place of the runner's greeting; "
                        f"it must print nothing, and pass the streams on with no terminal"
                    )
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        if not self.is_in_step:
            raise DeviceLost("the runner is gone")
        self.is_in_step = False
        try:
            yield
        except (BrokenPipeError, EOFError):
            try:
                ending = describe_exit(self._process.wait(_EXIT_SECONDS), brief=True)
            except subprocess.TimeoutExpired:
                ending = "closed its streams"
            raise DeviceLost(f"the runner {ending}") from None
        self.is_in_step = True

    def _receive(self, buffer: Any) -> Any:
        self._input.flush()
        if self._output.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise EOFError
        return buffer


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
