"""The project's own math functions, as expressions that vectorise on every target."""

FUNCTIONS = {}
ROUNDINGS = {}
