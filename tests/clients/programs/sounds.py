"""Audio for the programs that listen."""

import numpy as np

RATE = 16_000
FORMANTS = [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480), (300, 870, 2240)]


def babble():
    """Vowels with a falling pitch, between two silences."""
    time, syllables = np.arange(RATE // 4) / RATE, []
    for formants in FORMANTS * 2:
        pitch = 150 - 160 * time
        phase, harmonics = 2 * np.pi * np.cumsum(pitch) / RATE, np.arange(1, 30)[:, None]
        gains = sum(1 / (1 + ((harmonics * pitch - each) / 80) ** 2) for each in formants) / harmonics
        syllables.append((gains * np.sin(harmonics * phase)).sum(0) * np.hanning(len(time)) ** 0.5)
    sound = np.concatenate([np.zeros(RATE), *syllables, np.zeros(RATE)])
    return (0.5 * sound / abs(sound).max() + np.random.default_rng(0).normal(0, 1e-3, len(sound))).astype("f")
