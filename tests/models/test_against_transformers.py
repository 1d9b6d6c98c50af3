import numpy as np
import pytest

from marsjax.models.source import open_model
from tests.support.models import load, mesh_of, plain_logits
from tests.support.tokenizers import byte_tokenizer

pytestmark = pytest.mark.torch

TINY = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "rms_norm_eps": 1e-3,
}


def relative_error(name, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        expected = theirs(torch.tensor(tokens)[None]).logits[0].numpy()
    model = open_model(name)
    actual = plain_logits(model.config, load(model, mesh_of()), np.array(tokens))
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(
    ("family", "settings", "dtype"),
    [
        ("llama", {"tie_word_embeddings": True}, "float32"),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}, "float16"),
        ("qwen2", {}, "bfloat16"),
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, "bfloat16"),
        ("qwen3", {"head_dim": 4, "attention_bias": True}, "float32"),
    ],
)
def test_tiny_random_models(family, settings, dtype, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY, **settings))
    for parameter in model.parameters():  # biases start at 0 and norms at 1, which hides faults
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path, max_shard_size="60KB")
    byte_tokenizer().save_pretrained(tmp_path)
    error = relative_error(str(tmp_path), np.random.default_rng(0).integers(320, size=50).tolist())
    print(f"relative error {error:.1e}")
    assert error < 1e-4


@pytest.mark.slow
def test_smollm2(smollm):
    messages = [{"role": "user", "content": "Name three rivers, and add 17 to 25. " * 8}]
    tokens = open_model(smollm).tokenizer.apply_chat_template(messages, return_dict=False)
    error = relative_error(smollm, tokens)
    print(f"relative error {error:.1e}")
    assert error < 1e-4
