"""Agents that crash, never call, or change their task, against scripted replies."""

import itertools
import json
import runpy
import traceback

import agents
import pytest

from examples.agents.calculator import CLIENT  # importing it also turns the SDK's tracing off
from marsjax import Agent, MarsjaxError, Role, Task, load_tasks
from marsjax.core.rollout.config import PipelineConfig
from marsjax.core.rollout.pipeline import Pipeline
from marsjax.testing import ScriptedSampler, play
from tests.support.agents import CALL, in_threads, roll_out, said
from tests.support.commands import CASES
from tests.support.scripted import TASK, evaluate_scripted, roll_out_until_update, user

AGENTS = CASES / "agents"


@pytest.fixture(autouse=True)
def _threads():
    """tests/server/test_workers.py checks that failures cross from real workers."""
    with in_threads():
        yield


def in_turn(*texts):
    texts = itertools.cycle(texts)
    return lambda role, prompt, index: next(texts)


def parses(task, urls):
    return json.loads(said(urls["agent"], [user(task.question)]))


def first_batch(agent, script):
    sampler = ScriptedSampler(script)
    config = PipelineConfig(groups_per_update=1, max_open_tasks=2)
    pipeline = Pipeline(config, Agent(agent=agent), lambda _: TASK, sampler, sampler.rollout_config)
    try:
        roll_out_until_update(pipeline, sampler)
        return pipeline.take_batch()
    finally:
        pipeline.close()


@pytest.mark.parametrize(("reply", "rewards"), [("1", (1, 0)), ("-2", (-2, -4))])
def test_four_crashes_and_four_successes_train_against_each_other(reply, rewards):
    rolled = roll_out(parses, in_turn(reply, "{"), group_size=8)
    [group] = rolled.groups
    assert group.rewards == rewards * 4 and group.advantages == (1, -1) * 4
    assert (rolled.counts["failures"], rolled.counts["outages"]) == (4, 0)


def test_the_agents_sdks_error_for_wrong_arguments_earns_the_least(capsys):
    @agents.function_tool(failure_error_function=None)
    def add(a: int, b: int) -> int:
        return a + b

    async def agent(task, urls):
        model = agents.OpenAIChatCompletionsModel(
            "any", CLIENT.with_options(base_url=urls["agent"])
        )
        await agents.Runner.run(agents.Agent("Adder", tools=[add], model=model), task.question)
        return 1

    rolled = roll_out(agent, in_turn("4", CALL.replace("2", '"two"')))
    assert sorted(rolled.groups[0].rewards) == [0, 1]
    assert "raised ModelBehaviorError" in capsys.readouterr().err


def test_a_prompt_that_the_models_reply_made_too_long_earns_the_least():
    def agent(task, urls):
        said(urls["agent"], [user(said(urls["agent"], [user("?")]))])
        return 1

    role = Role("agent", max_prompt_tokens=50)
    rolled = roll_out(agent, in_turn("short", "long" * 20, "x"), role=role)
    assert rolled.groups[0].rewards == (1, 1, 0)


def test_only_a_services_failure_is_left_out():
    def agent(task, urls):
        reply = said(urls["agent"], [user("?")])
        if reply == "search":
            raise RuntimeError("no results") from ConnectionRefusedError()
        return json.loads(reply)

    rolled = roll_out(agent, in_turn("1", "search", "{"), group_size=3)
    assert rolled.groups[0].rewards == (1, None, 0)
    assert (rolled.counts["failures"], rolled.counts["outages"]) == (1, 1)


def test_an_agent_that_always_fails_stops_training_with_its_traceback(capsys):
    with pytest.raises(MarsjaxError, match=f"raised JSONDecodeError.*{__file__}") as raised:
        first_batch(parses, in_turn("{"))
    assert "return json.loads(said(" in "".join(traceback.format_exception(raised.value))
    assert capsys.readouterr().err.count("return json.loads(said(") == 1


def test_a_model_that_seldom_gets_through_still_trains():
    [samples] = first_batch(parses, in_turn(*"{" * 99, "1")).samples
    assert sorted(sample.reward for sample in samples) == [0] * 7 + [1]


def test_an_agent_that_never_calls_its_url_stops_training_and_evaluation(tmp_path):
    never_calls = runpy.run_path(str(AGENTS / "agents.py"))["never_calls"]
    with pytest.raises(MarsjaxError, match="never called its URL"):
        first_batch(never_calls, in_turn("4"))
    with pytest.raises(MarsjaxError, match="never called its URL"):
        evaluate_scripted(Agent(agent=never_calls), [TASK], in_turn("4"), tmp_path, samples=100)


def test_every_rollout_has_its_own_row():
    case = runpy.run_path(str(AGENTS / "agents.py"))
    [task, _] = load_tasks(str(AGENTS / "tasks.jsonl"), require_answers=False)
    system = Agent(agent=case["shared_task"], group_size=4)
    for method in (system.rollout, system.evaluate, system.rollout):
        play(method, task, in_turn("word"))
    assert case["SEEN"] == [1] * 9


@pytest.mark.parametrize("otherwise", ["0", "{", "null", '{"agent": null}', "{}"])
def test_four_tasks_of_eight_score_a_half_in_every_figure(otherwise, tmp_path):
    def script(role, prompt, index):
        return '{"agent": 1}' if "easy" in prompt else otherwise

    tasks = [Task(f"{kind} {n}", ()) for kind in ("easy", "hard") for n in range(4)]
    scores, _ = evaluate_scripted(Agent(agent=parses), tasks, script, tmp_path)
    names = "accuracy", "accuracy/agent", "reward", "reward/agent"
    assert scores.means == dict.fromkeys(names, 0.5) | {"failed": 0.5 * (otherwise != "0")}


def test_failures_do_not_raise_a_mean_of_negative_rewards(tmp_path):
    scores, _ = evaluate_scripted(Agent(agent=parses), [TASK], in_turn("-1", "{"), tmp_path, 2)
    assert (scores.means["reward"], scores.means["reward/agent"]) == (-1, -1)
    assert scores.means["failed"] == 0.5


def test_a_role_that_is_never_rewarded_has_no_score_and_loses_no_task(tmp_path):
    system = Agent(agent=parses, roles=("agent", "customer"))
    scores, _ = evaluate_scripted(system, [TASK], in_turn('{"agent": 1}', "{"), tmp_path, 2)
    assert scores.lost == 0 and set(scores.means.values()) == {0.5}
    assert not any("customer" in name for name in scores.means)
