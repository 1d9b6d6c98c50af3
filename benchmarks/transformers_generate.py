"""Times the decoding of transformers' `generate`, with random weights, for accelerator.py.

    python benchmarks/transformers_generate.py <a config as JSON> <prompt tokens> <most replies>

It is a process of its own, since JAX takes nearly all of a card. The last line is JSON.
"""

import json
import sys
import time
from typing import Any

import torch
import transformers

NEW_TOKENS, WARM_UP_TOKENS = 24, 4
CACHE_SHARE = 0.5
"""The cache's share of free memory. Prefill needs the rest, and each reply copies its prompt."""


def main(settings: dict[str, Any], prompt_tokens: int, most_replies: int) -> None:
    """Prints the rate of decoding, for as many replies as fit, as JSON."""
    on_gpu = torch.cuda.is_available()
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device("cuda" if on_gpu else "cpu"):
        dtype = torch.bfloat16 if on_gpu else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        replies = most_replies
        if on_gpu:
            heads = config.num_hidden_layers * config.num_key_value_heads
            reply_bytes = 2 * heads * config.head_dim * dtype.itemsize * prompt_tokens
            replies = min(replies, int(CACHE_SHARE * torch.cuda.mem_get_info()[0] / reply_bytes))
        prompts = torch.randint(config.vocab_size, (replies, prompt_tokens))
    times = []

    def note_time(tokens: Any, scores: Any) -> Any:
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        return scores

    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        top_k=0,
        max_new_tokens=NEW_TOKENS,
        logits_processor=transformers.LogitsProcessorList([note_time]),
    )
    timed = times[WARM_UP_TOKENS:]
    rate = replies * (len(timed) - 1) / (timed[-1] - timed[0])
    device = "gpu" if on_gpu else "cpu"
    print(json.dumps({"tokens_per_second": rate, "replies": replies, "platform": device}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
