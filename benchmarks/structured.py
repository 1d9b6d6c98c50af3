"""How fast the sampler decodes structured replies, beside free ones.

    python benchmarks/structured.py [--model NAME] [--requests 64] [--tokens 64]

Each request has its own prompt and its own schema, which is too long for a reply to finish, so
all decode the same number of tokens. The time is all of the host's and the devices' except prefill,
and includes compiling the grammars. A shared machine's speed drifts, so each speed is compared with
the free one of its own round. The last line is JSON.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from marsjax.devices import environment

if __name__ == "__main__":
    environment.restart_with_tuned_malloc()
environment.prepare()

import jax

from marsjax.commands.parsing import TRAIN
from marsjax.core.agents.chat import Chat
from marsjax.core.agents.grammar import Structure
from marsjax.core.engine.worker import Worker
from marsjax.core.records import Request
from marsjax.core.sampler.sampler import Sampler
from marsjax.models.source import open_model
from marsjax.startup.spec import EngineSpec


def schema_of(name: str) -> dict[str, Any]:
    """Returns the schema of a long list of records, one of whose fields has this name."""
    fields = {
        name: {"type": "string", "maxLength": 24},
        "year": {"type": "integer", "minimum": 1000, "maximum": 2100},
        "kind": {"enum": ["port", "island", "river"]},
        "is_open": {"type": "boolean"},
    }
    record = {"properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": {"type": "object", **record}, "minItems": 100}


def tokens_a_second(
    worker: Worker, chat: Chat, requests: int, tokens: int, structured: int, seed: int
) -> float:
    """Returns the speed at which `requests` replies decode, if so many of them are `structured`."""
    question = "List places by the sea in JSON, for atlas number"
    prompts = [
        chat.encode([{"role": "user", "content": f"{question} {n}."}]) for n in range(requests)
    ]
    sampler, started = Sampler(worker, chat.decode), time.perf_counter()
    for index, prompt in enumerate(prompts):
        request = Request((index, 0), "solver", prompt, 1, seed * requests + index, tokens)
        if index < structured:
            structure = Structure(schema_of(f"name_{seed}_{structured}_{index}"), None)
            request = dataclasses.replace(request, grammar=structure.grammar(chat, ""))
        sampler.submit(request)
    while not sampler.idle:
        sampler.collect(sampler.dispatch())
    seconds = time.perf_counter() - started - sampler.counts["seconds/prefill"]
    assert sampler.counts["decoded_tokens"] == requests * tokens
    return requests * tokens / seconds


def shares_of(speeds: list[float], free_speeds: list[float]) -> dict[str, float]:
    """Returns the median, least and greatest of the rounds' speeds over their free ones."""
    shares = [round(speed / free, 3) for speed, free in zip(speeds, free_speeds, strict=True)]
    return {"median": statistics.median(shares), "least": min(shares), "greatest": max(shares)}


def main() -> None:
    """Prints each round's speeds, and then their medians and shares of the free speed as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    flags = {
        "model": arguments.model,
        "system": "single",
        "train_data": "arithmetic:3",
        "solver_max_prompt_tokens": 128,
        "solver_max_tokens": arguments.tokens,
        "slots": arguments.requests,
    }
    config = TRAIN.config_from_flags([f"--{name}={value}" for name, value in flags.items()])
    model = open_model(arguments.model)
    chat = Chat(model.tokenizer, model.end_tokens, thinking=False)
    endless = dataclasses.replace(model, end_tokens=frozenset({-1}))
    setup = EngineSpec.of(config.engine, endless, jax.devices()[:1]).sampler
    worker = Worker(setup)
    worker.load_sampler(model.files.load(setup.stacked_weights))

    counts = {"free": 0, "one structured": 1, "all structured": arguments.requests}
    speeds: dict[str, list[float]] = {name: [] for name in counts}
    for seed in range(1 + arguments.rounds):  # the first round compiles
        in_order = list(counts.items())
        if seed % 2:  # so that a steady drift favours none
            in_order.reverse()
        for name, count in in_order:
            speed = tokens_a_second(worker, chat, arguments.requests, arguments.tokens, count, seed)
            if seed:
                speeds[name].append(speed)
                print(f"{name:16}{speed:8.1f} tokens a second", flush=True)
    medians = {name: statistics.median(each) for name, each in speeds.items()}
    shares = {name: shares_of(each, speeds["free"]) for name, each in speeds.items()}
    print(json.dumps({"tokens_a_second": medians, "share_of_free": shares}))


if __name__ == "__main__":
    main()
