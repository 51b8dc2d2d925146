"""Races ONNX Runtime on tree ensembles, on one thread: `python -m benchmarks.trees [--target TARGET]`."""

import argparse
import os
import sys
import tempfile
import time
import timeit
from functools import partial
from itertools import cycle

import numpy as np
import onnxruntime
from lightgbm import LGBMClassifier
from onnx import ModelProto
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor
from xgboost import XGBClassifier

import tensmith

FEATURES, TREES, ROUNDS = 30, 300, 15
LEAST_SPEEDUPS = {1: 1, 1000: 3}  # of boosted trees, by batch
MOST_COMPILE_SECONDS = 20


def models() -> dict[str, ModelProto]:
    random = np.random.default_rng(0)
    x = random.standard_normal((8000, FEATURES), np.float32)
    y = np.sin(x @ random.standard_normal((FEATURES, 8)) / 4).sum(axis=1) + random.standard_normal(len(x))
    types = [("X", FloatTensorType([None, FEATURES]))]
    lightgbm = LGBMClassifier(n_estimators=TREES, n_jobs=1, verbose=-1).fit(x, (y > 0) * 1)
    xgboost = XGBClassifier(n_estimators=TREES, learning_rate=0.1, n_jobs=1).fit(x, (y > 0) * 1)
    boosted = GradientBoostingRegressor(n_estimators=TREES, max_features=3, random_state=0).fit(
        x[:2000], y[:2000]
    )
    forest = ExtraTreesRegressor(63, max_features=3, random_state=0).fit(x, y)
    return {
        "LightGBM, 31 leaves": convert_lightgbm(lightgbm, initial_types=types, zipmap=False),
        "XGBoost, depth 6": convert_xgboost(xgboost, initial_types=types),
        "scikit-learn, depth 3": to_onnx(boosted, x[:1]),
        "forest": to_onnx(forest, x[:1]),
    }


def race(runs: list, batch: int) -> np.ndarray:
    """Seconds a call. The rows change, since a branch predictor would learn a repeated one by heart."""
    calls = max(1000 // batch, 2)
    batches = np.random.default_rng(1).standard_normal((calls, batch, FEATURES), np.float32)
    feeds = cycle([{"X": x} for x in batches])
    for ours, theirs in zip(*(run({"X": batches[0]}) for run in runs)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    timers = [timeit.Timer(lambda run=run: run(next(feeds)), timer=time.process_time) for run in runs]
    return np.min([[timer.timeit(calls) for timer in timers] for _ in range(ROUNDS)], axis=0) / calls


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="host")
    target, options, passed = parser.parse_args().target, onnxruntime.SessionOptions(), True
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    print("| Model | Nodes | Compile | Batch | Tensmith | ONNX Runtime | Speed-up |\n" + "|---" * 7 + "|")
    for name, model in models().items():
        nodes = sum(
            len(a.ints) for node in model.graph.node for a in node.attribute if a.name == "nodes_nodeids"
        )
        session, start = onnxruntime.InferenceSession(model.SerializeToString(), options), time.perf_counter()
        with tensmith.compile(model, target=target, threads=1) as compiled:
            seconds = time.perf_counter() - start
            passed &= seconds < MOST_COMPILE_SECONDS
            for batch, least in LEAST_SPEEDUPS.items():
                ours, theirs = race([compiled.run, partial(session.run, None)], batch)
                passed &= name == "forest" or theirs >= least * ours
                times = f"{ours * 1e6:,.1f} us | {theirs * 1e6:,.1f} us | {theirs / ours:.1f}x"
                print(f"| {name} | {nodes:,} | {seconds:.1f} s | {batch:,} | {times} |", flush=True)
    return int(not passed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TENSMITH_CACHE_DIR"] = empty
        sys.exit(main())
