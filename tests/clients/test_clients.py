"""Published programs run unchanged, and give ONNX Runtime's answers. Each prints them as a line of JSON."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.clients

PROGRAMS = {
    "magika": "file_types.py",
    "rapidocr": "page_ocr.py",
    "ddddocr": "short_text_ocr.py",
    "openwakeword": "wake_words.py",
    "fastembed": "embeddings.py",
    "faster-whisper": "voice_activity.py",
    "optimum": "feature_extraction.py",
}


def answers(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-4000:]
    return list(leaves(json.loads(result.stdout.splitlines()[-1])))


def leaves(value):
    if isinstance(value, list | dict):
        yield f"{len(value)} items"
        for item in value if isinstance(value, list) else map(list, sorted(value.items())):
            yield from leaves(item)
    else:
        yield value


@pytest.mark.parametrize("client", PROGRAMS)
def test_a_program_gives_the_same_answers(client, empty_cache):
    program = Path(__file__).parent / "programs" / PROGRAMS[client]
    found = answers("-m", "tensmith.ort", program)
    assert any(empty_cache.rglob("*.tsm")), "nothing was compiled"
    assert found == [
        pytest.approx(x, rel=1e-4, abs=1e-4) if type(x) is float else x for x in answers(program)
    ]
