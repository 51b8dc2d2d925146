"""How a failed run says which of the compiler's assumptions about ranks it broke. A check has only words."""

import re

_START = "a rank depends on the run, and the model was compiled for the case where "
_PATTERN = re.compile(re.escape(_START) + r"`(.*?)` is (true|false)", re.DOTALL)


def assumption_text(claim: str, truth: bool) -> str:
    return f"{_START}`{claim}` is {str(truth).lower()}"


def broken_assumption(message: str) -> tuple[str, bool] | None:
    """The claim in an error's message and the truth that was assumed for it, if the error is of that kind."""
    found = _PATTERN.search(message)
    return (found[1], found[2] == "true") if found else None
