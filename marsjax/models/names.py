"""The one table between the decoder's weight names and Hugging Face's."""

from marsjax.models.config import ModelConfig
from marsjax.models.decoder import weight_shapes

_OUTSIDE_LAYERS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm.scale": "model.norm.weight",
    "head": "lm_head.weight",
}
_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "attention.q": "self_attn.q_proj",
    "attention.k": "self_attn.k_proj",
    "attention.v": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}


def hub_names(config: ModelConfig) -> dict[str, str | list[str]]:
    """For each weight, its tensor's name, or for a stacked weight one name a layer."""
    table: dict[str, str | list[str]] = {}
    for name in weight_shapes(config):
        if name in _OUTSIDE_LAYERS:
            table[name] = _OUTSIDE_LAYERS[name]
            continue
        module, _, leaf = name.removeprefix("layers.").rpartition(".")
        suffix = f"{_LAYER_MODULES[module]}.{'bias' if leaf == 'bias' else 'weight'}"
        table[name] = [f"model.layers.{layer}.{suffix}" for layer in range(config.layers)]
    return table
