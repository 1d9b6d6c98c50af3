import asyncio
import io
import threading
import time

import numpy as np
import pytest

from marsjax import Group, MarsjaxError, Outage, PromptTooLong, Role
from marsjax.rollout.driver import Driver
from marsjax.rollout.scripted import ScriptedSampler, Truncated, play_through
from marsjax.store.archive import read_snapshot, write_snapshot
from tests.support.scripted import TASK, user

ROLE = Role("solver")


def echo():
    return ScriptedSampler(lambda role, prompt, member: prompt.split("\n")[1].split("<")[0])


def test_decoding_goes_on_while_a_call_is_slow():
    released = threading.Event()

    async def speak(ctx):
        await ctx.generate(ROLE, [user("a long enough reply")])
        released.set()

    async def main(ctx):
        return await asyncio.gather(ctx.call(released.wait, 20), speak(ctx))

    assert play_through(main, echo(), deterministic=False)[0] == [True, None]


def test_deterministic_mode_delivers_calls_in_the_order_asked():
    order = []

    async def wait(ctx, seconds):
        await ctx.call(time.sleep, seconds)
        order.append(seconds)

    async def main(ctx):
        await asyncio.gather(wait(ctx, 0.2), wait(ctx, 0.0), wait(ctx, 0.1))

    play_through(main, echo())
    assert order == [0.2, 0.0, 0.1]


@pytest.mark.parametrize(
    "outside",
    [
        lambda: asyncio.sleep(0.01),
        lambda: asyncio.to_thread(int),
        lambda: asyncio.Event().wait(),
        lambda: asyncio.wait_for(asyncio.Future(), 1),
    ],
)
def test_awaiting_anything_else_points_to_ctx_call(outside):
    async def main(ctx):
        await outside()

    with pytest.raises(MarsjaxError, match=r"ctx\.call"):
        play_through(main, echo())


def test_calls_give_plain_data():
    assert play_through(lambda ctx: ctx.call(lambda x: (x, np.float32(2)), x=1), echo())[0] == [
        1,
        2.0,
    ]
    with pytest.raises(MarsjaxError, match="plain data"):
        play_through(lambda ctx: ctx.call(object), echo())


@pytest.mark.parametrize("error", [Outage("down"), ConnectionRefusedError(), TimeoutError()])
def test_an_outage_is_no_reward_and_is_counted(error):
    def grader(text, answers):
        raise error

    async def main(ctx):
        turns = await ctx.generate(ROLE, [user("?")], n=2)
        return [await ctx.grade(grader, turn, TASK) for turn in turns]

    rewards, _, counts = play_through(
        main, ScriptedSampler(lambda r, p, member: ["4", Truncated("4")][member])
    )
    assert rewards == [None, 0.0] and counts == {"outages": 1}


def test_a_long_prompt_inside_a_task_group_ends_only_its_task():
    async def main(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.generate(Role("solver", max_prompt_tokens=1), [user("?")]))

    assert isinstance(play_through(main, echo())[0], PromptTooLong)


@pytest.mark.parametrize("reward", [float("nan"), "yes"])
def test_a_reward_that_is_no_number_is_refused(reward):
    async def main(ctx):
        [turn] = await ctx.generate(ROLE, [user("?")])
        await ctx.grade(lambda *_: reward, turn, TASK)

    with pytest.raises(MarsjaxError, match="finite number"):
        play_through(main, echo())


def test_a_bug_in_a_tool_stops_the_run():
    with pytest.raises(ZeroDivisionError):
        play_through(lambda ctx: ctx.call(divmod, 1, 0), echo())


def test_a_task_that_ends_takes_its_unfinished_requests_with_it():
    sampler = echo()

    async def main(ctx):
        asks = [asyncio.ensure_future(ctx.generate(ROLE, [user(t)])) for t in ("x" * 50, "y")]
        [first], _ = await asyncio.wait(asks, return_when=asyncio.FIRST_COMPLETED)
        return first.result()[0].text

    assert play_through(main, sampler)[0] == "y" and sampler.idle


def test_randomness_follows_the_task():
    async def main(ctx):
        return [ctx.rng().random(), ctx.rng().random()]

    first, again, other = (play_through(main, echo(), serial)[0] for serial in (1, 1, 2))
    assert first == again and len({*first, *other}) == 4


def siblings(calls, suffix=""):
    """Three coroutines whose later prompts depend on the order in which earlier ones ended."""

    def tool(text):
        calls.append(text)
        return text.upper()

    async def main(ctx):
        board = []

        async def sibling(text):
            for _ in range(2):
                prompt = text + "".join(board) + str(ctx.rng().integers(10)) + suffix
                turns = await ctx.generate(ROLE, [user(prompt)], n=2)
                board.append((await ctx.call(tool, turns[0].text))[0])
                ctx.emit(Group.score(turns, [0, 1]))

        await asyncio.gather(sibling("ccccccc"), sibling("d"), sibling("eeee"))
        return board

    return main


def interrupted(ticks, calls):
    sampler, groups = echo(), []
    driver = Driver(sampler, sampler.stage, deterministic=True)
    driver.admit(0, siblings(calls))
    for _ in range(ticks):
        groups += driver.tick().groups
    file = io.BytesIO()
    write_snapshot(file, driver.snapshot())
    driver.close()
    return read_snapshot(file)["0"], groups, sampler


@pytest.mark.parametrize("ticks", range(0, 22, 2))
def test_a_journal_rebuilds_a_task_and_nothing_is_done_twice(ticks):
    unbroken = echo()
    board, groups, _ = play_through(siblings([]), unbroken)
    assert board[:2] == ["D", "E"]

    saved, resumed_groups, first_sampler = interrupted(ticks, [])
    sampler, calls = echo(), []
    driver = Driver(sampler, sampler.stage, deterministic=True)
    driver.admit(0, siblings(calls), saved)
    while driver.open_tasks:
        resumed_groups += (output := driver.tick()).groups
    assert output.results == {0: board}
    assert [g.turns[0].text for g in resumed_groups] == [g.turns[0].text for g in groups]
    assert sampler.counts + first_sampler.counts == unbroken.counts
    entries = saved["journal"] + saved["pending"]
    assert len(calls) == 6 - sum(entry["request"].startswith("call") for entry in entries)


def test_a_call_that_has_finished_and_is_not_yet_delivered_is_not_made_again():
    calls = []

    def tool(items):
        calls.append(items.sort())
        return {"$array": [10**30, "\ud800"]}

    def open_task(saved=None):
        sampler = echo()
        driver = Driver(sampler, sampler.stage, deterministic=False)
        driver.admit(0, lambda ctx: ctx.call(tool, [2, 1]), saved)
        return driver

    driver, file = open_task(), io.BytesIO()
    while not (snapshot := driver.snapshot())["0"]["pending"]:
        time.sleep(0.01)
    write_snapshot(file, snapshot)
    resumed = open_task(read_snapshot(file)["0"])
    assert resumed.tick().results == {0: {"$array": [10**30, "\ud800"]}} and len(calls) == 1


def test_a_request_that_differs_from_the_journal_is_named():
    saved, _, _ = interrupted(8, [])
    sampler = echo()
    with pytest.raises(MarsjaxError, match=r"task 0: its request 1 was generate\(solver\)#"):
        Driver(sampler, sampler.stage, True).admit(0, siblings([], suffix="!"), saved)
