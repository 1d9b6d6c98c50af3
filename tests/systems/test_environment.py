"""`--system=environment` against scripted replies: interfaces, failures, scores and resuming."""

import contextlib
import dataclasses
import functools
import json
import random
import re
import sqlite3
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pydantic
import pytest

from marsjax import EnvironmentSystem, MarsjaxError, Outage, PromptTooLong, Role, System, Task
from marsjax.commands import ask
from marsjax.commands.parsing import ASK, TRAIN
from marsjax.core.rollout.driver import Driver
from marsjax.data.tasks import load_tasks
from marsjax.errors import Changed
from marsjax.evaluation.demonstrating import _longest_chats
from marsjax.server.requests import Refusal
from marsjax.server.served import ServedModels
from marsjax.store.best import best_step
from marsjax.systems.environment import thread
from marsjax.systems.environment.actions import action_format
from marsjax.systems.environment.interfaces import TextArena
from marsjax.testing import ScriptedSampler, Truncated, byte_tokenizer, play
from tests.support.scripted import evaluate_scripted
from tests.support.stored import stored_and_read

SEEDS = load_tasks("seeds:4")
tokenizer = functools.cache(byte_tokenizer)


def system_of(environment, **settings):
    return EnvironmentSystem(environment=environment, **{"group_size": 2} | settings)


def rolled_out(system, script, task=SEEDS[0]):
    return play(system.rollout, task, script, tokenizer=tokenizer())


def in_turn(*replies):
    """A script that gives these replies in the order in which they are asked for."""
    left = iter(replies)
    return lambda role, prompt, index: next(left)


def always(reply):
    return lambda role, prompt, index: reply


def outcomes(group):
    """Each episode's reward, by its index."""
    return dict(zip(group.episodes, group.rewards, strict=True))


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


class Countdown:
    """Each turn costs 1, and takes a number off the 3 that are left."""

    def reset(self, seed=None):
        self.left = 3
        return "3 left", {}

    def step(self, action):
        if action == "down":
            raise Outage("the server is down")
        self.left -= int(action)
        return f"{self.left} left", -1, self.left <= 0, False, {"is_success": self.left == 0}


class Auction:
    """The buyer bids, and the seller says yes or no."""

    roles = ("buyer", "seller")

    def reset(self, seed):
        return {"buyer": "Bid."}, {}

    def step(self, actions):
        if "buyer" in actions:
            self.bid = int(actions["buyer"])
            return {"seller": f"Take {self.bid}?"}, 0, False, False, {}
        if {"yes": True, "no": False}[actions["seller"]]:
            return {}, {"buyer": -self.bid, "seller": self.bid}, True, False, {}
        return {"buyer": "Again."}, {"buyer": -1}, False, False, {}


def test_a_roles_chat_grows_and_each_turn_is_credited_with_what_follows_it():
    system = system_of(Countdown, instructions="Reach 0.")
    played = rolled_out(system, in_turn("1", "4", "1", "1"))
    [group] = played.groups
    assert (
        re.sub(r"<\|im_\w+\|>|\n", " ", played.prompts["player"][-1]).split()
        == (
            "system Reach 0. user 3 left assistant 1 user 2 left assistant 1 user 1 left assistant"
        ).split()
    )
    assert group.turns[2].conversation == list(group.turns[:3])
    assert outcomes(group) == {0: -3, 1: -1} and group.right == (True, True, True, False)
    # The returns are -3, -2, -1 against -1, so they differ from their means by 1, 1/2 and 0.
    assert np.multiply(group.advantages, group.deviation) == pytest.approx([-1, -0.5, 0, 1])

    whole = rolled_out(system_of(Countdown, credit="episode"), in_turn("1", "4", "1", "1"))
    assert whole.groups[0].advantages == (-1, 1)


def test_each_role_has_its_own_chat_and_earns_what_comes_before_its_next_turn():
    played = rolled_out(system_of(Auction), in_turn("1", "5", "no", "yes", "2", "yes"))
    buyer, seller = played.groups
    assert (buyer.role, buyer.turn_rewards) == ("buyer", (-1, -2, -5))
    assert (seller.role, seller.turn_rewards) == ("seller", (0, 2, 5))
    assert "Take" not in "".join(played.prompts["buyer"])


def test_roles_may_act_at_once_and_have_their_own_settings():
    class Match:
        def reset(self, seed):
            return {"b": "Pick.", "a": "Pick."}, {}

        def step(self, actions):
            return {}, actions == {"a": "x", "b": "y"}, True, False, {}

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Uneven(EnvironmentSystem):
        b: Role = Role("b", max_tokens=5)

    system = Uneven(environment=Match, roles=("a", "b"), group_size=2)
    a, b = rolled_out(system, in_turn("x", "x", "y", "x")).groups
    assert a.rewards == b.rewards == (1, 0)
    assert [group.turns[0].request.max_tokens for group in (a, b)] == [1024, 5]


@pytest.mark.parametrize("credit", ["turn", "episode"])
@pytest.mark.parametrize(
    ("replies", "settings"),
    [
        (["what?"], {}),
        ([Truncated("3")], {}),
        ([""], {}),
        (["0", "0", "0"], {"max_turns": 3}),
        (["0" * 200], {"role": Role("player", max_prompt_tokens=200)}),
    ],
    ids=["step raises", "cut off", "empty", "never ends", "outgrows the prompt"],
)
def test_a_failed_episode_earns_less_than_one_that_paid_for_its_turn(replies, settings, credit):
    system = system_of(Countdown, credit=credit, **settings)
    [group] = rolled_out(system, in_turn("3", *replies)).groups
    assert outcomes(group) == {0: -1, 1: -4 if "max_turns" in settings else -2}
    assert group.advantages[0] > 0 > max(group.advantages[1:]) and not any(group.right[1:])


def test_a_failure_costs_the_role_that_caused_it_and_neither_pays_nor_costs_the_other():
    script = in_turn("1", "2", "3", "yes", "yes", "maybe")
    buyer, seller = rolled_out(system_of(Auction, group_size=3), script).groups
    assert outcomes(buyer) == {0: -1, 1: -2, 2: None} and buyer.advantages == (1, -1, 0)
    assert outcomes(seller) == {0: 1, 1: 2, 2: -1}


class Cliff:
    """An action is the number that it earns, and -1 ends the episode."""

    def reset(self, seed):
        return "Go.", {}

    def step(self, action):
        return "Go.", int(action), action == "-1", False, {}


@pytest.mark.parametrize("credit", ["turn", "episode"])
def test_failing_loses_the_gains_and_keeps_the_costs(credit):
    script = in_turn("-1", "-100", "7", "")
    [group] = rolled_out(system_of(Cliff, credit=credit), script).groups
    assert outcomes(group) == {0: -1, 1: -101}
    if credit == "turn":  # the returns are -1 against -101, -2 and -2
        assert np.multiply(group.advantages, group.deviation) == pytest.approx(
            [50, -50, -0.5, -0.5]
        )


def test_an_evaluation_keeps_a_failures_costs_and_has_only_the_environments_accuracy(tmp_path):
    sampler = ScriptedSampler(in_turn("-1", "-100", ""), tokenizer())
    means = evaluate_scripted(system_of(Cliff), SEEDS[:2], sampler, tmp_path / "a")[0].means
    assert means == {"reward/player": -51, "failed": 0.5, "turns": 1.5}
    sampler = ScriptedSampler(in_turn("3", ""), tokenizer())
    scores = evaluate_scripted(system_of(Countdown), SEEDS[:2], sampler, tmp_path / "b")[0]
    assert (scores.means["accuracy"], scores.lost) == (0.5, 0)


def test_with_no_accuracy_the_best_step_has_the_highest_reward():
    rows = [{"step": 1, "reward/a": -3.0}, {"step": 2, "reward/a": -5.0}, {"step": 3}]
    assert best_step(rows) == 1
    assert best_step([*rows, {"step": 4, "reward/a": -9.0, "accuracy": 0.5}]) == 4


def test_is_success_is_read_by_role():
    ending = {}, 0, True, False, {"is_success": {"a": True, "b": False}}
    both = returning(({"a": "Go.", "b": "Go."}, {}), ending, roles=("a", "b"))
    a, b = rolled_out(system_of(both), always("1")).groups
    assert (a.right, b.right) == ((True, True), (False, False))


def test_a_role_keeps_what_it_has_paid_when_the_other_fails():
    buyer, _ = rolled_out(system_of(Auction), in_turn("0", "1", "yes", "no", "2", "")).groups
    assert outcomes(buyer) == {0: 0, 1: -1} and buyer.turn_rewards == (0, -1, 0)


def test_a_failure_is_shown_from_the_users_line_and_names_their_class(capsys):
    rolled_out(system_of(lambda: Countdown()), in_turn("3", "what?"))
    shown = capsys.readouterr().err
    assert "Countdown.step raised ValueError" in shown
    assert re.findall(r'File ".*/(\w+\.py)"', shown) == ["test_environment.py"]


def test_a_partial_has_its_classs_roles_and_a_function_needs_them_named():
    assert [r.name for r in system_of(functools.partial(Auction)).declare_roles()] == [
        "buyer",
        "seller",
    ]
    with pytest.raises(MarsjaxError, match="give --roles=buyer,seller"):
        rolled_out(system_of(lambda: Auction()), always("1"))


@pytest.mark.parametrize("is_parallel", [False, True])
def test_an_instance_that_another_episode_has_is_refused(is_parallel):
    only = Countdown()
    with pytest.raises(MarsjaxError, match="the same Countdown to two episodes"):
        rolled_out(system_of(lambda: only, parallel_environments=is_parallel), always("3"))


def test_gymnasiums_wrappers_hide_neither_a_schema_nor_a_shared_instance():
    gymnasium = pytest.importorskip("gymnasium")

    class Game(gymnasium.Env):
        action_schema = {"enum": [1, 2]}  # noqa: RUF012

        def reset(self, seed=None, options=None):
            return "Go.", {}

        def step(self, action):
            return "", action, True, False, {}

    system = system_of(lambda: gymnasium.Wrapper(Game()))
    assert rolled_out(system, in_turn("1", "2")).groups[0].rewards == (1, 2)
    only = Game()
    with pytest.raises(MarsjaxError, match="the same Game"):
        rolled_out(system_of(lambda: gymnasium.Wrapper(only)), always("1"))


def test_textarenas_wrappers_hide_neither_a_schema_nor_a_shared_instance():
    textarena = pytest.importorskip("textarena")
    only, wrap = textarena.make("Nim-v0-raw"), textarena.wrappers.LLMObservationWrapper
    only.action_schema = {"enum": ["[0 1]"]}
    assert action_format(wrap(only), "a").schema == {"enum": ["[0 1]"]}
    with pytest.raises(MarsjaxError, match="the same NimEnv"):
        rolled_out(system_of(lambda: wrap(only), roles=("a", "b")), always('"[0 1]"'))


def test_a_bare_game_drops_only_the_players_own_actions():
    kinds = pytest.importorskip("textarena").ObservationType
    messages = [
        (0, "Play 1.", kinds.PLAYER_ACTION),
        (0, "That costs a token.", kinds.GAME_MESSAGE),
        (1, "Play 2.", kinds.PLAYER_ACTION),
    ]
    game = types.SimpleNamespace(reset=lambda **_: None, get_observation=lambda: (0, messages))
    shown = TextArena(game, ["a", "b"]).reset(0)["observations"]
    assert shown == {"a": "[Player 0] That costs a token.\n[Player 1] Play 2."}


def test_a_warning_names_the_call_that_hangs_and_not_one_that_waits(monkeypatch, capsys):
    monkeypatch.setattr(thread, "_SLOW_SECONDS", 0.02)
    released, own = threading.Event(), thread.EnvironmentThread()
    monkeypatch.setattr(thread.console, "warn", lambda text: (print(text), released.set()))
    own.submit("Game.close", lambda: released.wait(10))
    assert own.run("Game.step", lambda: 3) == 3
    own.stop()
    assert capsys.readouterr().out.startswith("Game.close has not returned for 0.02 seconds")


def test_python_exits_past_a_hung_call_and_closes_the_other_environments():
    program = """
import time
from marsjax.systems.environment import thread
thread._SECONDS_AT_EXIT = 0.5
thread.EnvironmentThread().submit("Game.step", lambda: time.sleep(600))
thread.EnvironmentThread().submit("Game.close", lambda: (time.sleep(0.1), print("closed")))
"""
    ended = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True
    )
    assert ended.stdout == "closed\n" and "Game.step has not returned" in ended.stderr


def test_serve_refuses_the_model_system_with_the_cause():
    models = ServedModels(system_of(Countdown), loaded=None, key="")
    with pytest.raises(Refusal, match="EnvironmentSystem cannot answer a question") as refused:
        models.start(types.SimpleNamespace(model="system"), send=None)
    assert refused.value.status == 400


def test_giving_up_earns_less_than_a_draw_though_no_episode_of_the_group_was_lost():
    [group] = rolled_out(system_of(returning()), in_turn("draw", "")).groups
    assert group.rewards == (0, -1)


def test_a_role_cannot_escape_by_filling_the_others_chat():
    system = system_of(Auction, role=Role("player", max_prompt_tokens=100))
    buyer, _ = rolled_out(system, in_turn("1", "9" * 200, "yes")).groups
    assert outcomes(buyer) == {0: -1, 1: -2}


def test_what_the_model_did_not_cause_is_not_held_against_it():
    [group] = rolled_out(system_of(Countdown, group_size=3), in_turn("3", "down", "2", "1")).groups
    assert outcomes(group) == {0: -1, 1: None, 2: -2}
    with pytest.raises(PromptTooLong):
        rolled_out(system_of(Countdown, role=Role("player", max_prompt_tokens=5)), always("3"))


def returning(first=("Go.", {}), second=("", 0, True, False, {}), **attributes):
    methods = {"reset": lambda self, seed: first, "step": lambda self, action: second}
    return type("Odd", (), methods | attributes)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (None, "needs --environment"),
        (type("Empty", (), {}), "needs a method reset"),
        (lambda size: None, "must need no argument but task"),
        (lambda task: None, "needs task files"),
        (returning(first="Go."), r"reset must return \(observation, info\)"),
        (returning(first=(object(), {})), "must be text or JSON data"),
        (returning(second=("", 0, True, {})), r"step must return \(observation, reward, term"),
        (returning(second=("", None, True, False, {})), "reward must be a finite number"),
        (returning(second=("", 0, {"player": False}, False, {})), "must be True or False"),
        (returning(second=("", {"b": 1}, True, False, {})), "rewards 'b', but the roles are"),
        (returning(roles=("a", "b")), "an observation must be a dict"),
        (returning(roles="ab"), "must be a list of different names"),
        (returning(action_schema="a number"), "action_schema must give"),
        (returning(step=lambda self, action: missing), "which is a bug in it"),
    ],
)
def test_a_faulty_environment_stops_the_run_with_its_cause(environment, message):
    with pytest.raises(MarsjaxError, match=message):
        system = system_of(environment)
        system.prepare()
        rolled_out(system, always("1"))


def test_an_environment_gets_its_task_and_a_group_shares_one_seed():
    def make(task):
        task.columns["uses"].append(1)
        shown = f"{task.question} {task.columns['uses']}"
        return returning(reset=lambda self, seed: (f"{shown} <{seed}>", {}))()

    task = Task("Count.", (), {"uses": []})
    first, second = rolled_out(system_of(make), always("1"), task).prompts["player"]
    assert first == second and "Count. [1] <" in first
    task = Task("Count.", (), {"uses": [], "seed": "7"})
    assert "<7>" in rolled_out(system_of(make), always("1"), task).prompts["player"][0]
    with pytest.raises(MarsjaxError, match="would never see its task"):
        rolled_out(system_of(Countdown), always("3"), Task("Count.", ()))


def test_seeds_are_the_default_tasks_and_the_held_out_ones_are_others():
    def data(*flags):
        config = TRAIN.config_from_flags(["--system=environment", "--model=tiny", *flags])
        return config.tasks.train_data, config.evaluation.eval_data

    assert data() == ("seeds", "seeds_test")
    assert data("--train_data=seeds:9") == ("seeds:9", "seeds_test")
    assert data("--train_data=tasks.jsonl") == ("tasks.jsonl", "")
    training, held_out = ({t.columns["seed"] for t in load_tasks(name)} for name in data())
    assert (len(training), len(held_out)) == (50_000, 256) and not training & held_out
    with pytest.raises(MarsjaxError, match="from 1 to 1000000"):
        load_tasks("seeds:1000001")


def test_a_system_with_no_answer_is_refused_only_where_one_is_needed():
    @dataclasses.dataclass(frozen=True)
    class OnlyTrains(System):
        player: Role = Role("player")

        async def rollout(self, ctx, task):
            pass

    TRAIN.config_from_keywords(system=OnlyTrains, model="tiny")
    with pytest.raises(MarsjaxError, match="defines neither answer nor evaluate"):
        TRAIN.config_from_keywords(system=OnlyTrains, model="tiny", eval_data="puzzles_test")
    with pytest.raises(MarsjaxError, match="EnvironmentSystem cannot answer a question"):
        ask.run(ASK.config_from_flags(["--system=environment", "--model=tiny", "Why?"]))


def test_an_action_schema_goes_with_the_request_and_step_gets_the_value():
    class Move(pydantic.BaseModel):
        steps: int

    def step(self, action):
        return "", action.steps, True, False, {}

    system = system_of(returning(step=step, action_schema=Move))
    [group] = rolled_out(system, in_turn('{"steps":2}', '{"steps":5}')).groups
    assert group.rewards == (2, 5)
    assert "steps" in str(group.turns[0].request.grammar)
    [free] = rolled_out(system_of(returning()), always("1")).groups
    assert free.turns[0].request.grammar is None


def test_gymnasiums_frozen_lake_is_played_as_it_comes():
    gymnasium = pytest.importorskip("gymnasium")
    system = system_of(lambda: gymnasium.make("FrozenLake-v1", is_slippery=False))
    # One episode goes right and down into a hole. The other takes the shortest way to the goal.
    played = rolled_out(system, in_turn(*"2111", *"2122"))
    assert played.groups[0].turn_rewards == (0, 0, 0, 0, 0, 0, 0, 1)
    assert re.findall(r"user\n(\d+)", played.prompts["player"][-1]) == "0 4 8 9 13 14".split()
    with pytest.raises(MarsjaxError, match="only Text and Discrete"):
        rolled_out(system_of(lambda: gymnasium.make("Pendulum-v1")), always("1"))


@pytest.mark.parametrize("name", ["Nim-v0", "Nim-v0-raw"])
def test_textarenas_nim_is_played_as_it_comes(name, tmp_path):
    textarena = pytest.importorskip("textarena")
    make = functools.partial(textarena.make, name)
    system = system_of(make, roles=("first", "second"))
    # The second game ends with two invalid moves of the second player.
    script = in_turn("[0 3]", "[0 3]", "[1 4]", "[9 9]", "[2 4]", "[9 9]", "[2 1]")
    played = rolled_out(system, script)
    first, second = played.groups
    assert outcomes(first) == {0: -1, 1: 1} and outcomes(second) == {0: 1, 1: -1}
    chat = played.prompts["second"][-1]
    assert chat.count("Welcome to Nim") == chat.count("removes 3 from pile 0") == 1
    assert "removes 4 from pile 2" in chat

    def forfeit(role, prompt, index):
        return "[0 1]" if role == "first" else "[9 9]"

    means = evaluate_scripted(system, SEEDS[:1], forfeit, tmp_path)[0].means
    assert (means["reward/first"], means["invalid_move/second"]) == (1, 1)
    assert "accuracy" not in means
    with pytest.raises(MarsjaxError, match="cannot start with 1 player"):
        rolled_out(system_of(make), script)


def test_an_evaluation_counts_a_failed_episode_as_the_least_for_every_role(tmp_path):
    system, bids = system_of(Auction), iter("24")

    def script(role, prompt, index):
        if role == "buyer":
            return next(bids)
        return "yes" if "Take 2" in prompt else "maybe"

    sampler = ScriptedSampler(script, tokenizer())
    means = evaluate_scripted(system, SEEDS[:2], sampler, tmp_path / "some")[0].means
    expected = {"reward/buyer": -2, "reward/seller": 0.5, "failed": 0.5, "turns": 2}
    assert means == expected
    sampler = ScriptedSampler(always(Truncated("2")), tokenizer())
    means = evaluate_scripted(system, SEEDS[:2], sampler, tmp_path / "all")[0].means
    assert means == {"failed": 1, "turns": 1}


def test_a_demonstration_holds_a_chat_once_however_many_of_its_turns_were_rewarded():
    messages = [{"role": role, "content": "x"} for role in ("user", "assistant") * 3]
    chats = [{"role": "a", "messages": messages[:end]} for end in (2, 4, 6)]
    of_another_role = {"role": "b", "messages": messages[:2]}
    kept = map(json.loads, _longest_chats([*chats, of_another_role]))
    assert list(kept) == [chats[-1], of_another_role]


class Dice:
    """It draws from both global generators, and seeds neither."""

    def reset(self):
        self.rolls = []
        return "Roll.", {}

    def step(self, action):
        roll = random.randrange(1000)
        time.sleep(0.001)  # which lets any other thread in
        self.rolls.append(roll + int(np.random.randint(1000)) + int(action))
        return str(self.rolls), sum(self.rolls), len(self.rolls) == 3, False, {}


def by_turn(role, prompt, index):
    """Replies 1, 2 and 3 in a chat's three turns."""
    return str(prompt.count("assistant"))


@contextlib.contextmanager
def driving(system, saved=None):
    sampler = ScriptedSampler(by_turn, tokenizer())
    with contextlib.closing(Driver(sampler, sampler.rollout_config, deterministic=True)) as driver:
        driver.admit(0, lambda ctx: system.rollout(ctx, SEEDS[1]), saved)
        yield driver


def finish(driver):
    while not (output := driver.step()).results:
        pass
    return output.groups[0]


def saved_after(steps, system):
    with driving(system) as driver:
        for _ in range(steps):
            assert not driver.step().results
        return stored_and_read(driver.snapshot()).open_tasks[0]


def test_episodes_that_use_the_global_generators_repeat_and_leave_them_as_they_were():
    before = random.getstate(), np.random.get_state()[1].tolist()
    with driving(system_of(Dice, group_size=4)) as driver:
        rewards = finish(driver).turn_rewards
    python, numpy = random.Random(1), np.random.RandomState(np.random.MT19937(1))
    rolls = [python.randrange(1000) + numpy.randint(1000) + action for action in (1, 2, 3)]
    assert rewards == 4 * tuple(np.cumsum(rolls))
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize("steps", [1, 4, 7, 10])
def test_a_resumed_episode_meets_the_state_that_it_had_made(steps):
    system = system_of(Dice)
    with driving(system) as unbroken, driving(system, saved_after(steps, system)) as resumed:
        assert finish(resumed).turn_rewards == finish(unbroken).turn_rewards


def test_an_environment_that_does_not_repeat_is_noticed_and_its_task_is_not_resumed(capsys):
    class Unseeded(Dice):
        def reset(self):
            super().reset()
            return str(random.SystemRandom().random()), {}

    system = system_of(Unseeded)
    saved = saved_after(7, system)
    with pytest.raises(Changed, match="gives another result"), driving(system, saved):
        pass
    with driving(system) as driver:
        finish(driver)
    assert "began differently" in capsys.readouterr().err


@pytest.mark.parametrize("is_parallel", [False, True])
def test_an_environment_stays_on_one_thread_and_is_closed_once_however_it_ends(is_parallel):
    made, closed = [], []

    class Database(Countdown):
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")  # which refuses any other thread
            made.append(self)

        def step(self, action):
            self.connection.execute("select 1")
            return super().step(action)

        def close(self):
            self.connection.close()
            closed.append(self)

    system = system_of(Database, parallel_environments=is_parallel)
    [group] = rolled_out(system, in_turn("2", "what?", "1")).groups
    assert outcomes(group) == {0: -2, 1: -4}
    saved_after(2, system)  # which cancels the task
    assert len(made) == 4 and eventually(lambda: sorted(map(id, closed)) == sorted(map(id, made)))


def test_parallel_environments_wait_side_by_side():
    both_wait = threading.Barrier(2, timeout=10)

    def step(self, action):
        return "", both_wait.wait(), True, False, {}

    system = system_of(returning(step=step), parallel_environments=True)
    assert sorted(rolled_out(system, always("go")).groups[0].rewards) == [0, 1]
