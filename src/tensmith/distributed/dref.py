"""Handles to values that live on the workers."""

import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.typing import NDArray

from tensmith.base.errors import ClosedError, InputError
from tensmith.distributed import tasks

if TYPE_CHECKING:
    from tensmith.distributed.controller import Controller, GroupSpec


class DRef:
    """One value on each worker of a group. Passed to a command, it stands for that worker's own value."""

    def __init__(self, controller: "Controller", group: "GroupSpec", number: int) -> None:
        self._controller, self._spec, self._number = controller, group, number
        self._freed = False

    def value(self, worker: int = 0) -> Any:
        """Wait for the group's queued work, and fetch a copy of one worker's value."""
        return self._controller.ask_one(self._spec, worker, tasks.identity, self)

    def numpy(self, worker: int = 0) -> NDArray[Any]:
        """The same, for a value that must be an array."""
        return self._controller.fetch_array(self._spec, worker, self)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> "DRef":
        """Queue a call of each worker's value."""
        return self._controller.call(self._spec, self, arguments, keywords)

    def __getitem__(self, key: Any) -> "DRef":
        """Queue `value[key]` on each worker."""
        return self._controller.call(self._spec, operator.getitem, (self, key))

    def run(self, feeds: Mapping[str, object], outputs: Iterable[str] | None = None) -> "DRef":
        """Queue `Model.run` on each worker. The result holds each worker's list of outputs."""
        names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else outputs
        return self._controller.call(self._spec, tasks.run_model, (self, feeds, names))

    def free(self) -> None:
        """Drop the values once queued work is done with them, closing a model that the session opened."""
        if not self._freed:
            self._freed = True
            self._controller.free(self._spec, self._number)

    def reduce_for(self, controller: "Controller", group: "GroupSpec") -> tuple[Any, ...]:
        """How to pickle this into a command for `group`."""
        if self._freed:
            raise ClosedError("the DRef has been freed")
        if controller is not self._controller:
            raise InputError("the DRef belongs to another session")
        if group is not self._spec and (missing := sorted(set(group.ranks) - set(self._spec.ranks))):
            raise InputError(f"the DRef was made by another group, and has no value on workers {missing}")
        return tasks.look_up, (self._number,)

    def __iter__(self) -> NoReturn:
        raise TypeError("a DRef cannot be iterated: index it, or fetch its value")

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise InputError("a DRef has a value on each worker: fetch one with numpy(), or all with gather")

    def __reduce__(self) -> NoReturn:
        raise InputError("a DRef cannot be pickled or copied, only passed to its session's commands")

    def __repr__(self) -> str:
        return f"<{'freed ' if self._freed else ''}DRef {self._number} on workers {list(self._spec.ranks)}>"
