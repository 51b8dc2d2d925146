"""openwakeword scores a stream of audio, a frame at a time."""

import json

import numpy as np
from openwakeword import VAD, Model
from sounds import babble

np.random.seed(0)  # it fills its first buffer with noise
model, detector, audio = Model(), VAD(), (babble() * 32767).astype("int16")
frames = [audio[start : start + 1280] for start in range(0, len(audio) - 1280, 1280)]
scores = [{name: float(score) for name, score in model.predict(frame).items()} for frame in frames]
speech = [float(detector.predict(frame, frame_size=640)) for frame in frames]
print(json.dumps([scores, speech, model.preprocessor.get_features(4).tolist()]))
