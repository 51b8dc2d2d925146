import os
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def demo(**environment):
    result = subprocess.run(
        [sys.executable, DEMO], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Compile time" in result.stdout and "Latency" in result.stdout
    return result.stdout


def test_the_sentence_closest_in_meaning_comes_first(published_minilm):
    ranking = demo().splitlines()[-5:]
    assert "compiler can speed up" in ranking[0]


def test_offline_it_says_so_and_runs_a_built_in_network(tmp_path):
    assert "offline" in demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
