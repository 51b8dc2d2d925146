"""Turns text into speech with a Piper voice: `python examples/speak.py "Hello there." hello.wav`.

The `espeak-ng` program must be installed: it spells the words in phonemes.
"""

import json
import shutil
import subprocess
import sys
import unicodedata
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import tensmith

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def phoneme_ids(text: str, language: str, table: dict[str, list[int]]) -> list[int]:
    """Piper expects a mark at each end, and a blank after every sound."""
    command = ["espeak-ng", "-q", "--ipa", "-v", language]
    spelled = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout
    sounds = unicodedata.normalize("NFD", ", ".join(spelled.strip().splitlines()) + ".")
    ids = [number for sound in "^" + sounds if sound in table for number in table[sound] + table["_"]]
    return ids + table["$"]


def main(text: str, output: str) -> None:
    voice = json.loads(Path(hf_hub_download(REPOSITORY, VOICE + ".json")).read_text(encoding="utf-8"))
    ids = phoneme_ids(text, voice["espeak"]["voice"], voice["phoneme_id_map"])
    scales = [voice["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    with tensmith.compile(hf_hub_download(REPOSITORY, VOICE)) as model:
        samples = model.run({"input": [ids], "input_lengths": [len(ids)], "scales": scales})[0].ravel()
    rate = voice["audio"]["sample_rate"]
    with wave.open(output, "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    print(f"Wrote {len(samples) / rate:.1f} s to {output}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    if not shutil.which("espeak-ng"):
        sys.exit("espeak-ng is not installed")
    main(*sys.argv[1:])
