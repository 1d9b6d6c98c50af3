"""The recipes' flags, with a config.json in place of each one's model."""

import json

from marsjax.commands.config import TrainConfig
from marsjax.commands.parsing import training_flags
from marsjax.engine.spec import EngineSpec
from marsjax.models.source import open_model_spec

MODELS = {
    "marsrl_30b": ("Qwen3-30B-A3B-Thinking-2507", {}),
    "mars_8b": ("Qwen3-8B", {}),
    "mars_8b_lora": ("Qwen3-8B", {}),
    "marsrl_4b": (
        "Qwen3-8B",
        {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    ),
    "gpu": ("Qwen3-0.6B", {"hidden_size": 2048, "intermediate_size": 6144}),
    "quickstart": (
        "Qwen3-0.6B",  # with SmolLM2-135M's shape
        {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
        | {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152},
    ),
}


def recipe_flags(shared_data, folder, name, **changes):
    base, settings = MODELS[name]
    raw = json.loads((shared_data / f"models/{base}.config.json").read_text())
    (path := folder / "config.json").write_text(json.dumps(raw | settings | changes))
    return [f"--flagfile={name}", f"--model={path}"]


def plan_of(flags, devices):
    config = TrainConfig(**training_flags(flags).build())
    return config, EngineSpec.of(config.engine, open_model_spec(config.run.model), devices)
