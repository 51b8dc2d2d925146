"""Saves samples of the current artifact format: `python -m tests.runtime.samples.make`.

Run it once for each new format. Existing samples stand for the artifacts that users have, and never change.
"""

from pathlib import Path

import tensmith
from tensmith.base.target import LEVELS
from tensmith.runtime.artifact import PLAIN_FORMAT, TEXT_FORMAT
from tests.frontend.onnx.text_models import word_counter
from tests.runtime.modules import library_artifact
from tests.runtime.programs import artifact_bytes, lookup_program

if __name__ == "__main__":
    for architecture in ("x86-64", "aarch64"):
        path = Path(__file__).with_name(f"format-{PLAIN_FORMAT}-{architecture}.tsm")
        if not path.exists():
            path.write_bytes(artifact_bytes(lookup_program(), LEVELS[architecture]))
        path = path.with_name(f"format-{PLAIN_FORMAT}-{architecture}-procedures.tsm")
        if not path.exists():
            path.write_bytes(library_artifact(LEVELS[architecture]))
        path = path.with_name(f"format-{TEXT_FORMAT}-{architecture}.tsm")
        if not path.exists():
            with tensmith.compile(word_counter(), target=LEVELS[architecture]) as model:
                model.save(path)
