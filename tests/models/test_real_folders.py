"""Model folders and hub answers as they really come, in small invented forms."""

import json
import shutil

import httpx
import huggingface_hub
import pytest
import safetensors.numpy

from marsjax import MarsjaxError, cli
from marsjax.models.source import open_model
from marsjax.models.tiny import tiny_model_folder, write_tiny_model
from tests.support.commands import CASES
from tests.support.models import EXPERTS
from tests.support.runs import train

EXPECTED = json.loads((CASES / "models/expected.json").read_text())


def test_a_base_models_reply_ends_where_its_template_ends_a_turn():
    model = open_model(str(CASES / "models/base_chatml"))
    names = model.tokenizer.convert_ids_to_tokens(list(model.end_tokens))
    assert set(names) == set(EXPECTED["base_chatml"]["a_reply_ends_at"])


def test_text_survives_a_mislabelled_tokenizer_or_it_is_refused(monkeypatch):
    name, text = CASES / "models/mislabelled_llama", "What is 6 + 9?\nSay why."
    tokenizer = open_model(str(name)).tokenizer
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text
    monkeypatch.setattr(type(tokenizer), "decode", lambda *_: "Whatis6+9?")
    with pytest.raises(MarsjaxError, match="upgrade transformers"):
        open_model(str(name))


def test_a_template_of_the_users_is_trained_with_kept_and_exported(tmp_path):
    template = open_model("tiny").tokenizer.chat_template
    base = shutil.copytree(tiny_model_folder(), tmp_path / "base")
    (base / "chat_template.jinja").unlink(missing_ok=True)
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"chat_template": None}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    flags = f"--model={base}", "--steps=1", "--eval_data="
    with pytest.raises(MarsjaxError, match="give --chat_template"):
        train(tmp_path / "run", *flags)
    (file := tmp_path / "mine.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    train(tmp_path / "run", *flags, f"--chat_template={file}")
    file.unlink()
    assert cli.main(["export", f"--run_dir={tmp_path}/run", f"--output={tmp_path}/out"]) == 0
    assert open_model(f"{tmp_path}/out").tokenizer.chat_template == template


def test_an_adapter_and_fused_experts_are_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(MarsjaxError, match="PEFT adapter"):
        open_model(str(tmp_path))
    write_tiny_model(tmp_path, **EXPERTS)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    experts = "model.layers.0.mlp.experts"
    tensors[f"{experts}.gate_up_proj"] = tensors.pop(f"{experts}.0.gate_proj.weight")
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(MarsjaxError, match="experts are fused"):
        open_model(str(tmp_path))


def test_a_pull_requests_revision_and_a_gated_model(monkeypatch):
    def download(name, revision, **_):
        if (name, revision) == ("owner/open", "refs/pr/1"):
            return tiny_model_folder()
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1"))
        raise huggingface_hub.errors.GatedRepoError("401 Client Error.", response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert open_model("owner/open@refs/pr/1").digest == open_model("tiny").digest
    with pytest.raises(MarsjaxError, match=r"gated.*HF_TOKEN"):
        open_model("owner/gated")
