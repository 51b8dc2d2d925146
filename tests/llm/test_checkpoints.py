"""Finding, reading and refusing checkpoints."""

import json
import os
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import huggingface_hub.constants
import numpy as np
import pytest
from huggingface_hub.errors import GatedRepoError

import tensmith
from tensmith.llm.checkpoint import Checkpoint, locate
from tensmith.llm.engine import open_engine
from tensmith.llm.tensor_files import Tensors
from tests.llm.checkpoints import BFLOAT16, random_tensors, small_config, write_checkpoint

CONFIG = small_config()
INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"


def test_tensors_are_read_only_views_in_their_stored_types(tmp_path):
    types = [np.float32, np.float16, BFLOAT16]
    stored = {
        name: each.astype(types[i % 3]) for i, (name, each) in enumerate(random_tensors(CONFIG).items())
    }
    tensors = Tensors(Checkpoint(write_checkpoint(tmp_path, CONFIG, stored, files=2)).files, "model.")
    for name, expected in stored.items():
        found = tensors.read(name.removeprefix("model."), *expected.shape)
        assert found.dtype == expected.dtype and np.array_equal(found, expected)
        assert not (found.flags.writeable or found.flags.owndata)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({UP: None}, tensmith.ModelError, f"no tensor '{UP}'"),
        ({"lm_head.weight": None}, tensmith.ModelError, "no tensor 'lm_head.weight'"),
        ({UP: np.zeros((48, 80), "float32")}, tensmith.ModelError, rf"{UP}.*\(48, 80\).*\(80, 48\)"),
        ({UP: np.zeros((80, 48), "int8")}, tensmith.UnsupportedError, f"{UP}.*I8"),
        ({f"{UP}_scale": np.ones(80, "float32")}, tensmith.UnsupportedError, f"{UP}_scale"),
        ({"lm_head.bias": np.ones(101, "float32")}, tensmith.UnsupportedError, "lm_head.bias"),
        ({"norm.weight": np.ones(48, "float32")}, tensmith.ModelError, "norm.weight' twice"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, empty_cache, change, error, message):
    tensors = {name: each for name, each in (random_tensors(CONFIG) | change).items() if each is not None}
    before = tensmith.live_resources()
    with pytest.raises(error, match=message):
        open_engine(write_checkpoint(tmp_path / "model", CONFIG, tensors))
    assert tensmith.live_resources() == before and not os.listdir(empty_cache)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:20], lambda data: data[:9] + data[10:]],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    file = write_checkpoint(tmp_path, CONFIG) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(tensmith.ModelError, match=r"model\.safetensors' is damaged"):
        open_engine(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "config.json' is not valid JSON"),
        ("config.json", "[]", "JSON object"),
        ("model-1.safetensors", None, "model-1.safetensors' is missing"),
        (INDEX, None, "neither model.safetensors nor"),
        (INDEX, '{"weight_map": [1]}', "weight_map"),
        (INDEX, '{"weight_map": {"a": "a\\u0000"}}', "is missing"),
        (INDEX, '{"weight_map": {"a": "../model-0.safetensors"}}', "outside the checkpoint's folder"),
        (INDEX, '{"weight_map": {"a": "/model-0.safetensors"}}', "outside the checkpoint's folder"),
    ],
)
def test_a_missing_or_malformed_file_is_named(tmp_path, file, content, message):
    path = write_checkpoint(tmp_path, CONFIG, files=2) / file
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(tensmith.ModelError, match=message):
        open_engine(tmp_path)


def test_a_pickle_is_refused(tmp_path):
    (write_checkpoint(tmp_path, CONFIG) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(tensmith.UnsupportedError, match=r"pickle \(pytorch_model.bin\)"):
        open_engine(tmp_path)


def test_every_change_to_a_checkpoint_changes_its_digest(tmp_path):
    file = write_checkpoint(tmp_path, CONFIG, files=2) / "model-1.safetensors"
    digests, status = [Checkpoint(tmp_path).digest()], file.stat()
    with file.open("r+b") as opened:  # in place, with the same size and time
        opened.seek(-4, os.SEEK_END)
        opened.write(bytes(4))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    digests.append(Checkpoint(tmp_path).digest())
    for change in ({"rms_norm_eps": 0.1}, {"rope_theta": 9}, {"eos_token_id": 3}, {}):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
        digests.append(Checkpoint(tmp_path).digest())
    assert len(set(digests[:4])) == 4 and digests[1] == digests[4] == digests[5]


def test_weights_that_change_during_a_compile_are_not_cached(tmp_path, empty_cache, monkeypatch):
    @contextmanager
    def retrain():
        yield
        write_checkpoint(tmp_path / "model", CONFIG, random_tensors(CONFIG, np.float16))

    monkeypatch.setattr("tensmith.lang.models.write_model", lambda *arguments: None)
    with pytest.raises(tensmith.ModelError, match="changed while"):
        open_engine(write_checkpoint(tmp_path / "model", CONFIG), watch=retrain)
    assert not os.listdir(empty_cache)


def test_what_is_neither_a_folder_nor_a_name_is_refused(tmp_path):
    assert locate(write_checkpoint(tmp_path, CONFIG)) == locate(str(tmp_path)) == tmp_path
    with pytest.raises(tensmith.ModelError, match="is a file"):
        locate(tmp_path / "config.json")
    for absent in (tmp_path / "absent", "./absent", "a/b/c"):
        with pytest.raises(tensmith.ModelError, match="no folder"):
            locate(absent)
    with pytest.raises(tensmith.InputError):
        locate(None)


@pytest.fixture
def hub(tmp_path, monkeypatch, empty_cache):
    """Serves `hub.remote` into a cache laid out as the client's, and lists the requests."""
    hub = SimpleNamespace(remote=write_checkpoint(tmp_path / "remote", CONFIG, files=2), requests=[])
    hub.revision, repository = "c0ffee", tmp_path / "hub/models--owner--model"

    def model_info(self, name, **options):
        hub.requests.append(name)
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in os.listdir(hub.remote)])

    def download(name, file, revision=None):
        assert revision == (None if file == "config.json" else hub.revision)
        hub.requests.append(file)
        for folder in ("refs", f"snapshots/{hub.revision}"):
            (repository / folder).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(hub.revision)
        return shutil.copy(hub.remote / file, repository / "snapshots" / hub.revision)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return hub


@pytest.mark.parametrize("call", ["HfApi.model_info", "hf_hub_download"])
def test_a_gated_model_is_not_called_missing(hub, monkeypatch, call):
    def refuse(*arguments, **options):
        raise GatedRepoError.__new__(GatedRepoError)  # its constructor differs between the client's versions

    monkeypatch.setattr(f"huggingface_hub.{call}", refuse)
    with pytest.raises(tensmith.ModelError, match=r"is gated.*huggingface\.co/owner/model"):
        locate("owner/model")


def test_only_what_is_needed_is_fetched_and_only_once(hub):
    needed = {*os.listdir(hub.remote), "tokenizer.json", "chat_template.jinja"}
    for file in ("tokenizer.json", "chat_template.jinja", "pytorch_model.bin", "consolidated.safetensors"):
        (hub.remote / file).touch()
    folder = locate("owner/model")
    assert set(os.listdir(folder)) == needed
    hub.requests.clear()
    assert locate("owner/model") == locate("hf://owner/model") == folder and not hub.requests
    (folder / "chat_template.jinja").unlink()
    assert set(os.listdir(locate("owner/model"))) == needed


def test_a_newer_revision_is_completed_once_another_program_has_fetched_its_config(hub):
    old = locate("owner/model")
    hub.revision = "decaf"
    assert locate("owner/model") == old
    huggingface_hub.hf_hub_download("owner/model", "config.json")
    new = locate("owner/model")
    assert new.name == "decaf" and set(os.listdir(new)) == set(os.listdir(old))


def test_a_snapshot_serves_offline(hub, empty_cache):
    folder = locate("owner/model")
    shutil.rmtree(empty_cache)
    shutil.rmtree(hub.remote)
    assert locate("owner/model") == folder
    with pytest.raises(tensmith.ModelError, match=r"'owner/other' is not a folder.*cannot be reached"):
        locate("owner/other")


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    (hub.remote / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(tensmith.UnsupportedError, match="bert"):
        locate("owner/model")
    assert hub.requests == ["owner/model", "config.json"]
