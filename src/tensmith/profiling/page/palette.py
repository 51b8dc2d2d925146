"""Gives the kinds of call that take the most time a colour each."""

from tensmith.profiling.records import Call, Profile, merged_by

_COLOURS = 8  # as many as page.css has


class Palette:
    def __init__(self, profile: Profile) -> None:
        kinds = sorted(merged_by(profile, lambda call: call.name), key=lambda kind: -kind.duration_us)
        self.coloured, self.others = kinds[:_COLOURS], kinds[_COLOURS:]
        self._classes = {kind.name: f"c{place}" for place, kind in enumerate(self.coloured)}

    def css_class(self, call: Call) -> str:
        return self._classes.get(call.name, "other")
