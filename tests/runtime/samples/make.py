"""Saves samples of the current artifact format: `python -m tests.runtime.samples.make`.

Run it once for each new format. Existing samples stand for the artifacts that users have, and never change.
"""

from pathlib import Path

from tensmith.base.target import LEVELS
from tensmith.runtime.artifact import FORMAT
from tests.runtime.modules import library_artifact
from tests.runtime.programs import artifact_bytes, lookup_program

if __name__ == "__main__":
    for architecture in ("x86-64", "aarch64"):
        path = Path(__file__).with_name(f"format-{FORMAT}-{architecture}.tsm")
        if not path.exists():
            path.write_bytes(artifact_bytes(lookup_program(), LEVELS[architecture]))
        path = path.with_name(f"format-{FORMAT}-{architecture}-procedures.tsm")
        if not path.exists():
            path.write_bytes(library_artifact(LEVELS[architecture]))
