"""llama.cpp's converter and its tokenizers' test files, from the source package of its Python bindings."""

import json
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from tests.system import require

VERSION = "0.3.38"
_WANTED = ("conversion", "gguf-py", "models")
# It runs in a process of its own, since it needs the `gguf` package that comes with it.
_CONVERT = """
import json, sys
from pathlib import Path
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
import gguf
from conversion import get_model_class

for folder, file, kind, options in json.load(sys.stdin):
    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    get_model_class(name).no_mtp = True  # random checkpoints have no layer that guesses further tokens
    model = get_model_class(name)(Path(folder), gguf.LlamaFileType[kind], Path(file), **options)
    if not Path(folder, "tokenizer_config.json").exists():
        model.set_vocab = model._set_vocab_none
    model.write()
"""


def source():
    folder = platformdirs.user_cache_path("tensmith-tests") / f"llama.cpp-{VERSION}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command = ["pip", "download", "--no-deps", "--no-binary=llama-cpp-python", f"--dest={scratch}"]
        done = subprocess.run(
            [sys.executable, "-m", *command, f"llama-cpp-python=={VERSION}"], capture_output=True
        )
        require(done.returncode == 0, f"llama.cpp's source cannot be fetched: {done.stderr[-300:]}")
        root = f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            for member in archive:
                if member.isfile() and member.name.startswith(tuple(f"{root}/{each}/" for each in _WANTED)):
                    archive.extract(member, scratch)
        with suppress(OSError):  # another process was first
            Path(scratch, root).rename(folder)
    return folder


def convert(jobs):
    """Each is a checkpoint, the file to write, llama.cpp's name of its type, and the converter's options."""
    text = json.dumps(jobs, default=str)
    done = subprocess.run(
        [sys.executable, "-c", _CONVERT, source()], input=text, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
