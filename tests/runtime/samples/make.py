"""Saves samples of each artifact format: `python -m tests.runtime.samples.make`.

Add one for each new format. Existing samples stand for the artifacts that users have, and never change.
"""

from pathlib import Path

import tensmith
from tensmith.base.target import LEVELS
from tests.frontend.onnx.models import parse
from tests.frontend.onnx.text_models import word_counter
from tests.runtime.modules import library_artifact
from tests.runtime.programs import artifact_bytes, lookup_program

if __name__ == "__main__":
    for architecture in ("x86-64", "aarch64"):
        path = Path(__file__).with_name(f"format-1-{architecture}.tsm")
        if not path.exists():
            path.write_bytes(artifact_bytes(lookup_program(), LEVELS[architecture]))
        path = path.with_name(f"format-1-{architecture}-procedures.tsm")
        if not path.exists():
            path.write_bytes(library_artifact(LEVELS[architecture]))
        path = path.with_name(f"format-2-{architecture}.tsm")
        if not path.exists():
            source = parse("(float8e4m3fn[N] x) => (float8e5m2[N] y) { y = Cast<to=19>(x) }")
            with tensmith.compile(source, target=LEVELS[architecture].name) as model:
                model.save(path)
        path = path.with_name(f"format-2-{architecture}-text.tsm")
        if not path.exists():
            with tensmith.compile(word_counter(), target=LEVELS[architecture]) as model:
                model.save(path)
