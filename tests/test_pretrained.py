import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from huggingface_hub import constants as hub_constants
from transformers import AutoModelForMaskedLM

from easydp import tiny
from easydp.config import ModelConfig
from easydp.data.builtin import python_docs
from easydp.errors import UsageError
from easydp.pretrained import check_model, describe_model, load_model, load_tokenizer, save

TINY = ModelConfig("tiny")


@pytest.fixture(scope="module")
def model():
    return load_model(TINY, AutoModelForMaskedLM)


@pytest.fixture
def folder(tmp_path, model):
    save(model, load_tokenizer(TINY), tmp_path / "model")
    return tmp_path / "model"


def check(name, max_length=128, pretrained=True):
    check_model(ModelConfig(str(name), pretrained), AutoModelForMaskedLM, max_length)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_tiny_tokenizer_spells_any_english_and_is_the_same_in_every_process():
    tokenizer = tiny.tokenizer()
    assert len(tokenizer) == tiny.config().vocab_size
    assert tokenizer.unk_token_id not in tokenizer("Zebras vex 19 jumpy quails?!")["input_ids"]
    held_out = python_docs()[1]
    assert sum(map(len, tokenizer(held_out)["input_ids"])) < 2 * sum(len(row.split()) for row in held_out)
    script = "import json; from easydp import tiny; print(json.dumps(tiny.tokenizer().get_vocab()))"
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    other = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert json.loads(other) == tokenizer.get_vocab()


def test_an_export_loads_quietly_and_fills_masks(folder, model, capfd):
    config = ModelConfig(str(folder))
    check(folder)
    loaded = load_model(config, AutoModelForMaskedLM)
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.training
    assert describe_model(config, loaded) == f"{folder}, pretrained, 267,280 parameters"
    assert load_tokenizer(config).get_vocab() == tiny.tokenizer().get_vocab()
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    assert len(transformers.pipeline("fill-mask", str(folder), device="cpu")("the [MASK] is bound")) == 5


def test_an_export_replaces_an_older_one_whole_or_not_at_all(folder, model, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    (folder / "older").touch()
    tokenizer = load_tokenizer(TINY)
    monkeypatch.setattr(tokenizer, "save_pretrained", disk_full)
    with pytest.raises(OSError, match="No space"):
        save(model, tokenizer, folder)
    assert (folder / "older").exists()
    save(model, load_tokenizer(TINY), folder)
    assert not (folder / "older").exists()
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("pretrained", [True, False])
def test_weights_are_fp32_whatever_the_checkpoint(folder, pretrained):
    load_model(TINY, AutoModelForMaskedLM).bfloat16().save_pretrained(folder)
    loaded = load_model(ModelConfig(str(folder), pretrained), AutoModelForMaskedLM)
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.float32}


def test_a_head_that_starts_random_is_reported(folder, model):
    model.bert.save_pretrained(folder)
    config = ModelConfig(str(folder))
    wrapped = torch.nn.Sequential(load_model(config, AutoModelForMaskedLM))
    assert re.search(r"starting random: cls\.predictions\.\S+ and \d more", describe_model(config, wrapped))


def test_random_weights_need_no_weight_file(folder):
    (folder / "model.safetensors").unlink()
    check(folder, pretrained=False)
    config = ModelConfig(str(folder), pretrained=False)
    assert "random weights" in describe_model(config, load_model(config, AutoModelForMaskedLM))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "without config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 50_000), "damaged or incomplete"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer files"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer files"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "tokenizer cannot be loaded"),
        (lambda folder: edit(folder / "tokenizer_config.json", mask_token=None), "without a mask token"),
        (lambda folder: edit(folder / "config.json", vocab_size=1000), "2,000 tokens .* only 1,000"),
        (lambda folder: transformers.GPT2Config().save_pretrained(folder), "gpt2 model, .* no MaskedLM head"),
    ],
)
def test_a_folder_that_cannot_train_is_refused_in_one_line(folder, spoil, message):
    spoil(folder)
    with pytest.raises(UsageError, match=message) as caught:
        check(folder)
    assert "\n" not in str(caught.value)


def test_weights_of_another_shape_are_refused(folder):
    edit(folder / "config.json", intermediate_size=32)
    with pytest.raises(UsageError, match=r"shape \(256,\) in the weights but \(32,\)"):
        load_model(ModelConfig(str(folder)), AutoModelForMaskedLM)


def test_every_shard_must_be_there(folder, model):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="600KB")
    check(folder)
    shard = max(folder.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(UsageError, match=f"lacks {shard.name}"):
        check(folder)


def test_a_wrong_folder_gets_the_nearest_right_one(folder):
    for wrong in [folder.with_name("modle"), folder.parent]:
        with pytest.raises(UsageError, match=re.escape(f"Did you mean {folder}?")):
            check(wrong)


@pytest.mark.parametrize(("model_type", "longest"), [("bert", 34), ("roberta", 32)])
def test_max_length_is_limited_to_what_the_model_can_run(folder, model_type, longest):
    edit(folder / "config.json", model_type=model_type, max_position_embeddings=34, pad_token_id=1)
    check(folder, longest, pretrained=False)
    with pytest.raises(UsageError, match=f"set it to {longest} or less"):
        check(folder, longest + 1, pretrained=False)
    built = load_model(ModelConfig(str(folder), pretrained=False), AutoModelForMaskedLM)
    built(torch.full((1, longest), 7))
    with pytest.raises((IndexError, RuntimeError)):
        built(torch.full((1, longest + 1), 7))


def test_max_length_leaves_room_for_text():
    check("tiny", 3)
    with pytest.raises(UsageError, match="set it to 3 or more"):
        check("tiny", 2)


def test_an_unreachable_hub_is_named_with_the_way_round_it(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UsageError, match=r"could not be reached.*model=tiny"):
        check("google-bert/bert-base-uncased")


def test_a_hub_model_is_downloaded_once_and_loads_when_the_hub_is_down(folder, tmp_path):
    downloads = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            known = "/someone/model" in self.path
            body = file.read_bytes() if known and file.is_file() else b""
            self.send_response(200 if body else 404)
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET" and body:
                downloads.append(file.name)
                self.wfile.write(body)

        def do_GET(self):
            self.do_HEAD()

    script = """
import logging
logging.basicConfig(level=logging.INFO)  # as Hydra does
from transformers import AutoModelForMaskedLM
from easydp.config import ModelConfig
from easydp.pretrained import check_model, load_model
for name, pretrained in [("someone/model", False), ("someone/model", True), ("someone/model", True),
                         ("bert-base-uncasd", True)]:
    try:
        check_model(ModelConfig(name, pretrained), AutoModelForMaskedLM, 128)
        load_model(ModelConfig(name, pretrained), AutoModelForMaskedLM)
        print("ok", flush=True)
    except ValueError as error:
        print(error)
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script]
        output = subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
        server.shutdown()
    without_hub = subprocess.check_output(command, env=environment, text=True, timeout=60).splitlines()
    assert without_hub[:3] == ["ok"] * 3
    assert "could not be reached" in without_hub[3]
    assert output.splitlines() == [
        "ok",
        "Downloading the weights of someone/model; later runs reuse them.",
        "ok",
        "ok",
        "model.name=bert-base-uncasd is neither a folder nor a model on the hub. "
        "Did you mean google-bert/bert-base-uncased?",
    ]
    assert downloads.count("model.safetensors") == 1
