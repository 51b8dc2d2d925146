"""Turns English speech into text with Whisper-tiny: `python -m examples.transcribe hello.wav`.

It needs the `bench` extra, since the first run exports the model from PyTorch. The file must be 16-bit WAV.
"""

import sys
import wave

import numpy as np
from numpy.typing import NDArray
from transformers import WhisperProcessor

import tensmith
from benchmarks import models
from benchmarks.varied import WHISPER_HEAD_SIZE, WHISPER_HEADS, cache_names

RATE = 16_000
WINDOW = 30 * RATE  # what Whisper hears at once
LONGEST = 448  # tokens
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def read_sound(path: str) -> NDArray[np.float32]:
    """One channel, at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2 or file.getnframes() == 0:
            raise wave.Error("it must hold 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        count = max(len(frames) * RATE // file.getframerate(), 1)
    resampled = np.fft.irfft(np.fft.rfft(frames.mean(1) / 32768, norm="forward"), count, norm="forward")
    return resampled.astype(np.float32)


def decode(
    decoder: tensmith.Model, heard: list[NDArray[np.float32]], prompt: list[int], end: int
) -> list[int]:
    """Take the likeliest token each time. After the prompt, a step reads only one: the cache has the rest."""
    past = [np.zeros((1, WHISPER_HEADS, 0, WHISPER_HEAD_SIZE), np.float32)] * len(heard)
    names, tokens, unread = cache_names("past") + cache_names("heard"), list(prompt), prompt
    while tokens[-1] != end and len(tokens) < LONGEST:
        logits, *past = decoder.run({"input_ids": [unread], **dict(zip(names, past + heard))})
        unread = [int(logits[0, -1, : end + 1].argmax())]  # the tokens after `end` are not text
        tokens += unread
    return tokens


def main(path: str) -> None:
    try:
        sound = read_sound(path)
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"cannot read {path}: {error}")
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    *prompt, end = processor.tokenizer.convert_tokens_to_ids([*PROMPT, "<|endoftext|>"])
    with (
        tensmith.compile(models.path("whisper-listener")) as listener,
        tensmith.compile(models.path("whisper-decoder")) as decoder,
    ):
        for start in range(0, len(sound), WINDOW):
            features = processor(sound[start : start + WINDOW], sampling_rate=RATE, return_tensors="np")
            tokens = decode(decoder, listener.run({"input_features": features.input_features}), prompt, end)
            text = processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            print(text.strip())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
