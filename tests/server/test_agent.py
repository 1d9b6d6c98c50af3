"""Agents on the real clients, rolled out against scripted replies."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import sys
import threading
import time

import openai
import pytest

from examples.agents.calculator import calculate
from marsjax import Agent, MarsjaxError, Role, Task
from marsjax.core.rollout.config import PipelineConfig
from marsjax.core.rollout.pipeline import Pipeline
from marsjax.core.rollout.scored_group import ScoredGroup
from marsjax.testing import ScriptedSampler, byte_tokenizer, play
from tests.support.agents import ADD, CALL, TOOL_TEMPLATE, chat, in_threads, roll_out, said
from tests.support.scripted import TASK, evaluate_scripted, roll_out_until_update, user

END = "<|im_end|>"


def assistant(text):
    return {"role": "assistant", "content": text}


def in_turn(*texts):
    """A script that gives these texts to its requests, one after another."""
    texts = itertools.cycle(texts)
    return lambda role, prompt, index: next(texts)


def always(text):
    return lambda role, prompt, index: text


def is_four(task, urls):
    return said(urls["agent"], [user(task.question)]) == "4"


def test_each_role_gets_a_group_with_its_own_rewards():
    def agent(task, urls):
        solution = said(urls["solver"], [user(task.question)])
        verdict = said(urls["verifier"], [user(f"Is it {solution}?")])
        return {"solver": solution == "4", "verifier": (verdict == "yes") == (solution == "5")}

    rolled = roll_out(agent, in_turn("4", "5", "yes", "yes"), roles=("solver", "verifier"))
    found = [(group.role, group.rewards, group.advantages) for group in rolled.groups]
    assert found == [("solver", (1, 0), (1, -1)), ("verifier", (0, 1), (-1, 1))]


def test_calls_that_go_on_from_a_reply_are_one_sample_with_the_sampled_ids():
    tokenizer = byte_tokenizer()
    # Two tokens, which would be one if the text were encoded again.
    apart = [*tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.eos_token_id]

    def agent(task, urls):
        messages = [user("Q1")]
        first = chat(urls["agent"], messages).choices[0].message
        return said(urls["agent"], [*messages, first, user("Q2")]) == "B"

    rolled = roll_out(
        agent, lambda role, prompt, index: "B" if "Q2" in prompt else apart, tokenizer
    )
    assert [trained for _, trained in rolled.samples()] == [f"ab{END}B{END}"] * 2
    first, second = rolled.sampler.requests[0].prompt, rolled.sampler.requests[-1].prompt
    assert second[: len(first) + 3].tolist() == [*first, *apart]


@pytest.mark.parametrize(
    ("second", "settings", "fields"),
    [
        ([user("Q1"), assistant("edited"), user("Q2")], {}, {}),
        ([user("other"), assistant("A"), user("Q2")], {}, {}),
        ([user("Q1"), assistant("A"), user("Q2")], {"tools": [ADD]}, {}),
        ([user("Q1"), assistant("A"), user("Q2")], {}, {"join_calls": False}),
    ],
    ids=["edited reply", "edited history", "other tools", "turned off"],
)
def test_any_other_call_starts_a_sample_of_its_own(second, settings, fields):
    def agent(task, urls):
        said(urls["agent"], [user("Q1")])
        said(urls["agent"], second, **settings)
        return 1

    rolled = roll_out(agent, lambda role, prompt, index: "AB"["Q2" in prompt], **fields)
    assert [trained for _, trained in rolled.samples()] == [f"A{END}", f"B{END}"] * 2


def test_branches_train_their_common_turn_once():
    def agent(task, urls):
        start = [user("Q1"), assistant(said(urls["agent"], [user("Q1")]))]
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda _: said(urls["agent"], [*start, user("Q2")]), range(3)))
        chat(urls["agent"], [*start, user("Q2")], n=2)
        return 1

    rolled = roll_out(agent, lambda role, prompt, index: "AB"["Q2" in prompt])
    trained = "".join(text for _, text in rolled.samples())
    assert (trained.count("A"), trained.count("B")) == (2, 10)


def test_a_rollout_enters_the_baseline_once_however_many_samples_it_has():
    def agent(task, urls):
        if said(urls["agent"], [user("first")]) == "lazy":
            return 0
        for question in "ab":
            said(urls["agent"], [user(question)])
        return 1

    rolled = roll_out(agent, in_turn("busy", "lazy", "x", "y"))
    [group] = rolled.groups
    assert group.rewards == (1, 1, 1, 0) and group.advantages == (1, 1, 1, -1)
    assert rolled.counts["mean_sum/rollout_reward/agent"] == 1
    assert rolled.counts["mean_count/rollout_reward/agent"] == 2


@pytest.mark.parametrize("template", ["own", "none", "Qwen2.5", "Qwen3"])
def test_the_agents_sdk_calls_its_tool_and_gives_one_sample(template, request):
    if template.startswith("Qwen"):
        path = request.getfixturevalue("shared_data") / f"models/{template}.chat_template.jinja"
        tokenizer = byte_tokenizer(path.read_text())
    else:
        tokenizer = byte_tokenizer(TOOL_TEMPLATE) if template == "own" else byte_tokenizer()

    def script(role, prompt, index):
        return r"\boxed{4}" if '"b": 2}' in prompt else f"<think>hm</think>{CALL}"

    rolled = roll_out(calculate, script, tokenizer)
    assert rolled.groups[0].rewards == (1, 1) and not rolled.counts["outages"]
    [(whole, trained), _] = rolled.samples()
    assert trained == rf"<think>hm</think>{CALL}{END}\boxed{{4}}{END}"
    assert whole.count("Adds two whole numbers") == 1
    result = "tool\n4<" if template == "own" else "<tool_response>\n4\n</tool_response>"
    assert result in whole.partition(CALL)[2]


def test_a_streamed_reply_is_joined_too():
    def agent(task, urls):
        chunks = chat(urls["agent"], [user("Q1")], stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return said(urls["agent"], [user("Q1"), assistant(text), user("Q2")]) == "B"

    rolled = roll_out(agent, lambda role, prompt, index: "B" if "Q2" in prompt else " é and so ")
    assert [trained for _, trained in rolled.samples()] == [f" é and so {END}B{END}"] * 2


def test_a_reply_that_a_stop_string_cut_is_not_continued():
    def agent(task, urls):
        start = [user("Q1"), assistant(said(urls["agent"], [user("Q1")], stop="Seen:"))]
        return said(urls["agent"], [*start, user("Q2")]) == "B" and start[1]["content"] == "A"

    def script(role, prompt, index):
        return "B" if "Q2" in prompt else "A Seen: more"

    rolled = roll_out(agent, script)
    assert rolled.groups[0].rewards == (1,) * 4
    assert "Seen" not in rolled.sampler.prompts("agent")[-1]


def test_the_flags_decide_the_sampling_and_each_rollout_has_its_own_seed(capsys):
    def agent(task, urls):
        return len(said(urls["agent"], [user("?")], temperature=0, seed=1, max_tokens=5))

    role = Role("agent", temperature=0.9, max_tokens=7)
    requests = roll_out(agent, always("x"), role=role).sampler.requests
    assert {(each.temperature, each.max_tokens) for each in requests} == {(0.9, 5)}
    assert len({each.seed for each in requests}) == 2
    assert capsys.readouterr().err.count("the agent sets temperature, which is ignored") == 1


def crash(task, urls):
    raise KeyError("lost")


async def leave(task, urls):
    sys.exit(3)


@pytest.mark.parametrize(
    ("failure", "warning"),
    [
        (crash, "the agent raised KeyError"),
        (leave, "raised SystemExit"),
        (lambda task, urls: None, "returned None"),
    ],
)
def test_an_agent_that_fails_earns_the_least(failure, warning, capsys):
    def agent(task, urls):
        reply = said(urls["agent"], [user("?")])
        return failure(task, urls) if reply == "fail" else reply == "4"

    rolled = roll_out(agent, in_turn("4", "fail"), group_size=4)
    [group] = rolled.groups
    assert group.rewards == (1, 0, 1, 0) and group.advantages == (1, -1, 1, -1)
    assert rolled.counts["failures"] == 2 and capsys.readouterr().err.count(warning) == 1


def test_waiting_for_the_model_is_not_hanging():
    def slow(role, prompt, index):
        time.sleep(1.8)
        return "4"

    assert roll_out(is_four, slow, agent_seconds=3).groups[0].rewards == (1, 1)


def test_a_url_is_loopback_has_its_own_key_and_dies_with_its_rollout():
    urls_given = []
    roll_out(lambda task, urls: urls_given.append(urls["agent"]) or 1, always("4"))
    assert len(set(urls_given)) == 2 and urls_given[0].startswith("http://127.0.0.1:")
    with pytest.raises(openai.AuthenticationError, match="rollout has ended"):
        said(urls_given[0], [user("?")])


def test_a_long_prompt_and_too_many_calls_are_errors_that_the_agent_can_catch():
    codes = []

    def agent(task, urls):
        for text in ("x" * 99, "short", "short"):
            try:
                said(urls["agent"], [user(text)])
            except openai.BadRequestError as error:
                codes.append(error.code)
        return 1

    rolled = roll_out(agent, always("4"), max_calls=2, role=Role("agent", max_prompt_tokens=50))
    assert sorted(codes) == ["context_length_exceeded"] * 2 + ["max_calls"] * 2
    assert len(rolled.groups[0].turns) == rolled.counts["prompts_too_long/agent"] == 2


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_stream_that_the_agent_closes_stops_and_trains_as_far_as_it_got(deterministic, goes_on):
    def agent(task, urls):
        with chat(urls["agent"], [user("endless")], stream=True) as stream:
            first = next(stream).choices[0].delta.content
        if goes_on:
            said(urls["agent"], [user("short")])
        return first.startswith("y")

    def script(role, prompt, index):
        return next(starts) + "x" * 10**5 if "endless" in prompt else "4"

    starts = iter("yn")
    rolled = roll_out(agent, script, deterministic=deterministic)
    scored = zip(rolled.samples(), rolled.groups[0].rewards, strict=True)
    firsts = {trained[0]: reward for (_, trained), reward in scored if trained != f"4{END}"}
    assert firsts == {"y": 1, "n": 0} and len(rolled.samples()) == 2 + 2 * goes_on
    assert rolled.sampler.idle and rolled.sampler.counts["decoded_tokens"] < 10**5


def test_a_reply_that_the_agent_never_saw_is_not_trained():
    def agent(task, urls):
        with contextlib.suppress(openai.APITimeoutError):
            said(urls["agent"], [user("endless")], timeout=0.5)
        return said(urls["agent"], [user("short")]) == "4"

    rolled = roll_out(
        agent, lambda role, prompt, index: [97] * 10**7 if "endless" in prompt else "4"
    )
    assert [trained for _, trained in rolled.samples()] == [f"4{END}"] * 2


def test_an_agent_that_retries_for_ever_earns_the_least(capsys):
    def agent(task, urls):
        while True:
            with contextlib.suppress(openai.BadRequestError):
                said(urls["agent"], [user("?")])

    assert roll_out(agent, always("4"), max_calls=2).groups[0].rewards == (0,) * 4
    assert "went on calling past --max_calls=2" in capsys.readouterr().err


def test_agents_that_wait_for_each_other_are_warned_of_in_a_deterministic_run(monkeypatch, capsys):
    monkeypatch.setattr("marsjax.core.rollout.driver._LONG_DELAY_SECONDS", 0.1)
    one_at_a_time = threading.Lock()

    def agent(task, urls):
        with one_at_a_time:
            return is_four(task, urls)

    assert roll_out(agent, always("4"), deterministic=False).groups[0].rewards == (1, 1)
    assert not capsys.readouterr().err
    roll_out(agent, always("4"), agent_seconds=3)
    assert "if agents wait for each other" in capsys.readouterr().err


@in_threads()
def test_batch_advantages_count_a_rollout_once_too_and_survive_a_save():
    def agent(task, urls):
        is_right = is_four(task, urls)
        for _ in range(3 * is_right):
            said(urls["agent"], [user("more")])
        return is_right

    sampler = ScriptedSampler(in_turn("4", "5"))
    config = PipelineConfig(
        max_open_tasks=1, synchronous=True, deterministic=True, advantage="batch"
    )
    system = Agent(agent=agent, group_size=2)
    pipeline = Pipeline(config, system, lambda _: TASK, sampler, sampler.rollout_config)
    roll_out_until_update(pipeline, sampler)
    [queued] = pipeline.snapshot().queue
    assert ScoredGroup.from_row(queued.row(), ()).baseline == queued.baseline == (1, 0)
    assert [each.advantage for each in pipeline.take_batch().samples[0]] == [1, 1, 1, 1, -1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("4", "must return a finite number"),
        (float("nan"), "must return a finite number"),
        ({"solver": 1}, "rewards 'solver', which is not among --roles: agent"),
    ],
)
def test_a_reward_of_the_wrong_form_stops_the_run(result, message):
    with pytest.raises(MarsjaxError, match=message):
        roll_out(lambda task, urls: result, always("4"))


def test_a_missing_or_misshapen_function_is_named_before_the_run():
    with pytest.raises(MarsjaxError, match="needs --agent"):
        Agent().prepare()
    with pytest.raises(MarsjaxError, match=r"must take \(task, urls\)"):
        Agent(agent=lambda task: 1).prepare()


def test_a_subclass_gives_roles_their_own_settings():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Two(Agent):
        critic: Role = Role("critic", max_tokens=5)

    assert [(role.name, role.max_tokens) for role in Two().declare_roles()] == [("critic", 5)]
    both = Two(roles=("writer", "critic"), role=Role("agent", max_tokens=9)).declare_roles()
    assert [(role.name, role.max_tokens) for role in both] == [("writer", 9), ("critic", 5)]


@in_threads()
def test_open_tasks_resume_afresh_and_queued_groups_are_kept():
    release = threading.Event()

    def agent(task, urls):
        reward = is_four(task, urls)
        while task.question == "task 0" and not release.is_set():
            said(urls["agent"], [user("again")])
        return reward

    def pipeline_of(sampler):
        config = PipelineConfig(
            groups_per_update=1, max_open_tasks=2, segment_tokens=1, deterministic=True
        )
        system = Agent(agent=agent, group_size=2, max_calls=10**6)
        return Pipeline(
            config, system, lambda n: Task(f"task {n}", ()), sampler, sampler.rollout_config
        )

    before = pipeline_of(sampler := ScriptedSampler(in_turn("4", "5")))
    roll_out_until_update(before, sampler)
    saved = before.snapshot()
    before.close()
    assert [group.task_id for group in saved.queue] == [1]
    assert saved.open_tasks[0].journal == saved.open_tasks[0].pending == []

    release.set()
    after = pipeline_of(sampler := ScriptedSampler(in_turn("4", "5")))
    after.restore(saved)
    assert after.take_batch().groups == saved.queue
    roll_out_until_update(after, sampler)
    assert after.take_batch().groups[0].task_id == 0
    after.close()


@in_threads()
def test_evaluation_scores_each_role_and_answering_gives_the_last_reply(tmp_path):
    def by_role(task, urls):
        return {"agent": 0.5 * is_four(task, urls)}

    for agent, means in (
        (is_four, {"accuracy": 1, "reward": 1, "accuracy/agent": 1, "reward/agent": 1}),
        (by_role, {"accuracy": 0, "reward": 0.5, "accuracy/agent": 0, "reward/agent": 0.5}),
    ):
        folder = tmp_path / agent.__name__
        scores, _ = evaluate_scripted(Agent(agent=agent), [TASK], always("4"), folder, samples=2)
        assert scores.means == means | {"failed": 0}
    scores, _ = evaluate_scripted(Agent(agent=crash), [TASK], always("4"), tmp_path / "crash")
    assert (scores.means["accuracy"], scores.means["failed"], scores.lost) == (0, 1, 0)

    assert play(Agent(agent=is_four).answer, "2 + 2?", always("5")).result == "5"
    assert play(Agent(agent=lambda task, urls: "mine").answer, "?", always("5")).result == "mine"
    with pytest.raises(MarsjaxError, match="KeyError"):
        play(Agent(agent=crash).answer, "?", always("5"))
