"""Agents on the real clients and the real engine, and `marsjax serve` on what they trained."""

import asyncio
import functools
import json
import os
import re
import shutil
import signal

import jax
import openai
import pytest

import marsjax
from marsjax import MarsjaxError
from marsjax.commands.parsing import TRAIN
from marsjax.flags.imports import find_object
from marsjax.training.run import TrainingRun
from tests.support.agents import chat, said
from tests.support.commands import ROOT, read_rows
from tests.support.manual import undocumented_keys
from tests.support.models import assert_trees_close
from tests.support.processes import running
from tests.support.runs import logged_groups, state_of
from tests.support.scripted import user

pytestmark = pytest.mark.slow
SMALL = (
    "--system=agent --train_data=arithmetic:3 --deterministic --groups_per_update=2 "
    "--max_open_tasks=2 --group_size=4 --segment_tokens=4 --slots=8 --decode_steps=4 "
    "--prefill_tokens=256 --row_lengths=256 --learning_rate=1e-3 --checkpoint_every=2"
).split()
# Short, and in Qwen's form. The test's model learns its one call in the warm start.
TOOL_TEMPLATE = (
    '{% if tools %}<tool_call>{"name"{% endif %}{% for m in messages %}<|{{ m.role }}|>'
    "{{ m.content[:8] }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def run(run_dir, *flags):
    training = TrainingRun(
        TRAIN.config_from_flags([*SMALL, f"--run_dir={run_dir}", *flags]), jax.devices()[:1]
    )
    training.run()
    return training


def two_roles(task, urls):
    solution = said(urls["solver"], [user(task.question)])
    report = said(urls["verifier"], [user(solution)])
    return {"solver": len(solution) % 2, "verifier": len(report) % 2}


def impatient(task, urls):
    with chat(urls["solver"], [user(task.question)], stream=True) as stream:
        return len(next(stream).choices[0].delta.content) % 2


TWO_ROLES = (
    f"--agent={__name__}:two_roles",
    "--roles=solver,verifier",
    "--model=tiny",
    "--role_max_prompt_tokens=64",
    "--role_max_tokens=12",
    "--steps=4",
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(tmp_path_factory.mktemp("agent"), *TWO_ROLES)


def test_a_two_role_agent_trains_on_what_was_sampled_and_repeats(trained, tmp_path):
    rows = read_rows(trained.folder.path / "metrics.jsonl")
    gaps = [row["logprob_gap"] for row in rows if row["logprob_gap"] is not None]
    assert gaps and max(gaps) < 1e-5 and not any("outages" in row for row in rows)
    assert {"trained_tokens/solver", "trained_tokens/verifier"} <= {
        key for row in rows for key in row
    }
    assert undocumented_keys(trained.folder.path) == set()
    assert_trees_close(state_of(run(tmp_path, *TWO_ROLES)), state_of(trained), 0)


def test_resuming_loses_and_repeats_no_tasks_groups(trained, tmp_path):
    run_dir = shutil.copytree(trained.folder.path, tmp_path / "run")
    shutil.rmtree(run_dir / "checkpoints/4")
    run(run_dir, *TWO_ROLES, "--steps=8")
    logged = [(group["task"], group["role"]) for group in logged_groups(run_dir)]
    before = [(group["task"], group["role"]) for group in logged_groups(trained.folder.path)]
    assert len(logged) == len(set(logged)) and set(before) < set(logged)


def test_streams_that_are_closed_early_train_with_their_logprobs(tmp_path):
    run(
        tmp_path,
        *TWO_ROLES,
        f"--agent={__name__}:impatient",
        "--role_max_tokens=180",
        "--steps=2",
        "--decode_steps=1",
    )
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert rows[0]["logprob_gap"] < 1e-5 and rows[0]["unscored/solver"] == 0


def reads_json(task, urls):
    json.loads(said(urls["agent"], [user(task.question)]))
    return 1


def test_an_agent_that_raises_on_malformed_replies_trains_its_crashes_down(tmp_path):
    run(
        tmp_path,
        f"--agent={__name__}:reads_json",
        *"--model=tiny --role_max_prompt_tokens=64 --role_max_tokens=2 --group_size=8".split(),
        *"--synchronous --max_open_tasks=4 --learning_rate=1e-2 --steps=8".split(),
        "--checkpoint_every=8",
    )
    rows = read_rows(tmp_path / "metrics.jsonl")
    crashes = [1 - row["mean/rollout_reward/agent"] for row in rows]
    assert crashes[0] > 0.7 and crashes[-1] < 0.4, crashes
    assert rows[0]["failures"] == 32 * crashes[0] and not any("outages" in row for row in rows)


def never_calls(task, urls):
    return 1


def test_evaluating_even_a_few_tasks_stops_if_the_agent_never_calls(trained):
    with pytest.raises(MarsjaxError, match="never called its URL"):
        marsjax.evaluate(trained.folder.path, agent=never_calls, eval_data="arithmetic_test:3")


def test_an_agent_of_the_sdk_trains_through_its_tool_calls(tmp_path):
    call = '<tool_call>{"name":"add","arguments":{"a":1,"b":1}}</tool_call>'
    chats = []
    for question in ("What is 0+1", "What is 2+2"):
        for answer in "0123":
            messages = [
                {"role": "system", "content": "Call add, and"},
                user(question),
                {"role": "assistant", "content": call},
                {"role": "tool", "content": "2"},
                {"role": "assistant", "content": answer},
            ]
            chats.append(json.dumps({"messages": messages, "tools": [{"type": "function"}]}))
    (tmp_path / "chats.jsonl").write_text("\n".join(chats))
    (tmp_path / "template.jinja").write_text(TOOL_TEMPLATE)
    run(
        tmp_path / "run",
        f"--agent={ROOT}/examples/agents/calculator.py:calculate",
        "--model=random:layers=1,hidden=48",
        f"--chat_template={tmp_path}/template.jinja",
        f"--warm_start={tmp_path}/chats.jsonl",
        *"--warm_start_steps=250 --warm_start_batch=8 --warm_start_rate=1e-2 --steps=2".split(),
        *"--role_max_prompt_tokens=180 --role_max_tokens=70 --segment_tokens=0".split(),
    )
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert rows[0]["logprob_gap"] < 1e-3 and all(row["grad_norm"] > 0 for row in rows)
    replies = [reply for group in logged_groups(tmp_path / "run") for reply in group["replies"]]
    joined = [reply for reply in replies if reply["earlier"]]
    assert len(joined) > len(replies) / 2 and joined[0]["earlier"][0]["text"] == call


def test_an_environment_of_verifiers_trains_on_its_rubrics_rewards(tmp_path, request):
    for number in (signal.SIGINT, signal.SIGTERM):  # for which the library sets its own handlers
        request.addfinalizer(functools.partial(signal.signal, number, signal.getsignal(number)))
    example = f"{ROOT}/examples/agents/verifiers_env.py"
    find_object(f"{example}:write_tasks")(tmp_path)
    data = f"--train_data={tmp_path}/train.jsonl"
    run(tmp_path / "run", *TWO_ROLES, "--roles=agent", f"--agent={example}:play", data, "--steps=2")
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert len(rows) == 2 and all(row["grad_norm"] > 0 for row in rows)
    assert max(row["logprob_gap"] for row in rows) < 1e-5
    rewarded = 0
    for group in logged_groups(tmp_path / "run"):
        total = str(sum(map(int, re.findall(r"-?\d", group["question"].replace(" ", "")))))
        for reply in group["replies"]:
            if total in reply["text"]:  # for which the rubric gives the share that the sum takes
                assert reply["reward"] == pytest.approx(len(total) / len(reply["text"]), abs=1e-3)
                rewarded += 1
    assert rewarded


def test_serve_answers_64_clients_at_once_streamed_and_not(trained, tmp_path):
    async def ask(client, index):
        model = ("system", "solver", "verifier", "solver")[index % 4]
        settings = {} if model == "system" else {"seed": index // 8}
        stream = index % 8 >= 4
        reply = await client.chat.completions.create(
            model=model, messages=[user("1+1")], stream=stream, **settings
        )
        if not stream:
            return reply.choices[0].message.content
        return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])

    async def ask_all(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            return await asyncio.gather(*(ask(client, index) for index in range(64)))

    flags = ["serve", f"--run_dir={trained.folder.path}", "--port=0"]
    with running(flags, tmp_path / "log") as server:
        server.wait_for(lambda: "/v1" in server.output)
        [url] = re.findall(
            r"serving system, solver, verifier at (http://127.0.0.1:\d+/v1)", server.output
        )
        answers = asyncio.run(ask_all(url))
        os.kill(server.pid, signal.SIGTERM)
        assert server.wait(60) == 0, server.output
    assert len(set(answers)) > 8 and any(answers[::4])
    for start in range(0, 64, 8):  # the same seed, unstreamed and streamed
        assert answers[start + 1 : start + 4] == answers[start + 5 : start + 8]
