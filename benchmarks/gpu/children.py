"""The check's child processes, each with a log, and none outliving its deadline."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
GRACE_SECONDS = 3  # after an interrupt, in which pytest writes what it has
_POLL_SECONDS = 0.05


class Child:
    def __init__(self, command: Sequence[str], log: Path, variables: Mapping[str, str] | None = None) -> None:
        self.log, self.timed_out = log, False
        paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}
        with open(log, "wb") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=environment | {**(variables or {})},
                process_group=0,
            )

    @property
    def problem(self) -> str | None:
        """Once it has ended."""
        if self.timed_out:
            return f"ran out of time; see {self.log.name}"
        return (
            f"ended with status {status}; see {self.log.name}" if (status := self._process.poll()) else None
        )

    def wait(self, deadline: float, sign: Path | None = None) -> None:
        """Until it ends, or makes the file `sign`. At the deadline it is stopped."""
        while self._process.poll() is None and not (sign and sign.exists()):
            if time.monotonic() >= deadline - GRACE_SECONDS:
                self.timed_out = True
                self._signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(max(deadline - time.monotonic(), 0))
                self.close()
            time.sleep(_POLL_SECONDS)

    def release(self) -> None:
        """End its input, which is what it waits for."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.release()
        self._process.wait()

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:  # not yet waited for, so the number is still its own
            os.killpg(self._process.pid, number)
