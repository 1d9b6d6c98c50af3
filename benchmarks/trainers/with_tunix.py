"""The same work in Tunix's `GRPOLearner`."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

from benchmarks.trainers.work import PROMPTS, RATE, SAMPLES, Clock, Work, rewards


def load(folder: str, mesh: jax.sharding.Mesh) -> Any:
    """Returns a Hugging Face folder's model as Tunix's Llama, in float32."""
    raw = json.loads(Path(folder, "config.json").read_text())
    config = llama.ModelConfig(
        num_layers=raw["num_hidden_layers"],
        vocab_size=raw["vocab_size"],
        embed_dim=raw["hidden_size"],
        hidden_dim=raw["intermediate_size"],
        num_heads=raw["num_attention_heads"],
        head_dim=raw["hidden_size"] // raw["num_attention_heads"],
        num_kv_heads=raw["num_key_value_heads"],
        rope_theta=raw["rope_theta"],
        norm_eps=raw["rms_norm_eps"],
        weight_tying=raw["tie_word_embeddings"],
    )
    return params.create_model_from_safe_tensors(folder, config, mesh, dtype=np.float32)


def main(work: Work) -> None:
    """Trains on the work, and prints each step's time."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    model, settings = load(work.model, mesh), work.settings
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE)),
        eval_every_n_steps=10**6,
        max_steps=work.steps,
        mini_batch_size=PROMPTS,
        train_micro_batch_size=settings["micro_batch"] // SAMPLES,
        rollout_micro_batch_size=PROMPTS,
        compute_logps_chunk_size=settings["logprob_chunk"],
    )
    length = work.prompt_tokens + 1  # it adds a first token of its own
    rollout = base_rollout.RolloutConfig(
        max_tokens_to_generate=work.new_tokens,
        max_prompt_length=length,
        kv_cache_size=length + work.new_tokens,
        temperature=1.0,
        top_p=1.0,  # with none it is greedy
        eos_tokens=[tokenizer.eos_token_id],
    )
    cluster = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=settings["rollout"],
        training_config=training,
        rollout_config=rollout,
    )
    engine = rl_cluster.RLEngine(actor=model, tokenizer=tokenizer, cluster_config=cluster)

    class Timed(grpo_learner.GRPOLearner):
        def _run_global_step(self, *args: Any, **kwargs: Any) -> None:
            super()._run_global_step(*args, **kwargs)
            jax.block_until_ready(nnx.state(engine.actor_trainer.model))
            clock.end_step()

    config = grpo_learner.GRPOConfig(num_generations=SAMPLES, beta=0.0)
    learner = Timed(engine, config, lambda completions, **rest: rewards(len(completions)))
    batches = [{"prompts": batch} for batch in np.array(work.prompts).reshape(-1, PROMPTS)]
    clock = Clock()
    with mesh:
        learner.train(batches)


if __name__ == "__main__":
    main(Work.from_command_line())
