"""faster-whisper's VAD finds the speech in some audio."""

import json

from faster_whisper.vad import get_speech_timestamps, get_vad_model
from sounds import babble

audio = babble()
probabilities = get_vad_model()(audio[: len(audio) // 512 * 512])
print(json.dumps([get_speech_timestamps(audio), probabilities.tolist()]))
