"""The same work in TRL's `GRPOTrainer`."""

import tempfile
from typing import Any

import datasets
import transformers
import trl

from benchmarks.trainers.work import PROMPTS, RATE, SAMPLES, Clock, Work, rewards


def main(work: Work, folder: str) -> None:
    """Trains on the work, and prints each step's time."""

    def reward(completion_ids: list[list[int]], **rest: Any) -> list[float]:
        assert [len(ids) for ids in completion_ids] == [work.new_tokens] * PROMPTS * SAMPLES
        return rewards(len(completion_ids))

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.end_step()

    settings = dict(work.settings)
    micro_batch = settings.pop("micro_batch")
    config = trl.GRPOConfig(
        folder,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=RATE,
        beta=0.0,
        num_generations=SAMPLES,
        max_completion_length=work.new_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // micro_batch,
        max_steps=work.steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    data = datasets.Dataset.from_dict({"prompt": work.prompts})
    trainer = trl.GRPOTrainer(work.model, reward, config, data, callbacks=[Timing()])
    clock = Clock()
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Work.from_command_line(), scratch)
