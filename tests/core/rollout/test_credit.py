"""A chat that is scored after each turn trains every token once, with its own turn's advantage."""

import dataclasses

import pytest

from marsjax import Group, Role, System
from marsjax.core.learner.packing import pack
from marsjax.core.rollout.advantages import batch_normalised, with_estimator
from marsjax.core.rollout.config import PipelineConfig
from marsjax.core.rollout.pipeline import Pipeline
from marsjax.core.rollout.scored_group import ScoredGroup
from marsjax.testing import ScriptedSampler, play
from tests.support.scripted import TASK, roll_out_until_update, user
from tests.support.stored import stored_and_read

PLAYER, OTHER = Role("player"), Role("other")
# Two chats of three turns, in which each reply is its own letter twice.
LETTERS = {"1?": "AB", "2?": "CD", "3?": "EF"}
REWARDS = (1, 0), (0, 1), (1, 0)
OWN = {"A": [1, 1], "B": [-1, -1], "C": [-1, -1], "D": [1, 1], "E": [1, 1], "F": [-1, -1]}


def script(role, prompt, index):
    asked = max(LETTERS, key=prompt.rfind)
    return 2 * LETTERS[asked][index if asked == "1?" else "BB" in prompt]


@dataclasses.dataclass(frozen=True)
class Game(System):
    rewards: tuple = REWARDS
    order: str = "as they come"

    async def rollout(self, ctx, task):
        turns, groups = await ctx.generate(PLAYER, [user("1?")], n=2), []
        for asked, rewards in zip(LETTERS, self.rewards, strict=True):
            if asked != "1?":
                turns = [(await ctx.generate(PLAYER, [turn, user(asked)]))[0] for turn in turns]
            if rewards:
                groups.append(Group.score(turns, rewards))
            if rewards and self.order == "as they come":
                ctx.emit(groups.pop())
        if self.order == "pooled":
            turns = [turn for group in groups for turn in group.turns]
            groups = [Group.score(turns, [each for group in groups for each in group.rewards])]
        for group in reversed(groups):
            ctx.emit(group)
            if self.order == "late":
                await ctx.generate(OTHER, [user("1?")])


def start(system, script=script, **settings):
    sampler = ScriptedSampler(script)
    config = PipelineConfig(max_open_tasks=1, deterministic=True, **settings)
    return Pipeline(config, system, lambda _: TASK, sampler, sampler.rollout_config), sampler


def next_samples(pipeline, sampler):
    roll_out_until_update(pipeline, sampler)
    return [sample for group in pipeline.take_batch().samples for sample in group]


def advantages_by_letter(samples, sampler):
    """The advantage of each of a letter's tokens, each time that the learner is given it."""
    [packed] = pack(samples, [1.0] * len(samples), [1024], rows=1)
    targets, found = packed.batch.targets, {}
    trained = targets.weight > 0
    for token, advantage in zip(
        packed.batch.labels[trained], targets.advantage[trained], strict=True
    ):
        found.setdefault(sampler.tokenizer.decode([int(token)]), []).append(float(advantage))
    assert 2 * len(found.pop("<|im_end|>")) == sum(map(len, found.values()))
    return found


@pytest.mark.parametrize("order", ["as they come", "backwards", "pooled"])
def test_each_token_has_its_own_turns_advantage_and_the_chat_is_laid_down_once(order):
    pipeline, sampler = start(Game(order=order), synchronous=True)
    samples = next_samples(pipeline, sampler)
    assert advantages_by_letter(samples, sampler) == OWN

    whole_chats = next_samples(*start(Game(rewards=((), (), (1, 0))), synchronous=True))
    [apart], [at_once] = (pack(each, [1.0] * 6, [1024], 1) for each in (samples, whole_chats))
    assert apart.used_tokens == at_once.used_tokens


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        (((), (), (1, 0)), {"A": 1, "B": -1, "C": 1, "D": -1, "E": 1, "F": -1}),
        (((1, 0), (), (0, 1)), {"A": 1, "B": -1, "C": -1, "D": 1, "E": -1, "F": 1}),
        (((), (1, 1), (1, 0)), {"E": 1, "F": -1}),
    ],
    ids=["only the last", "an unscored turn goes with the next", "an advantage of 0 stays"],
)
def test_turns_with_no_advantage_of_their_own(rewards, expected):
    pipeline, sampler = start(Game(rewards=rewards), synchronous=True)
    found = advantages_by_letter(next_samples(pipeline, sampler), sampler)
    assert found == {letter: [value, value] for letter, value in expected.items()}


def test_a_turn_that_a_later_one_has_trained_is_not_trained_again(capsys):
    pipeline, sampler = start(Game(order="late"), synchronous=True)
    found = advantages_by_letter(next_samples(pipeline, sampler), sampler)
    assert found == dict.fromkeys("ACE", [1, 1]) | dict.fromkeys("BDF", [-1, -1])  # noqa: RUF024
    assert capsys.readouterr().err.count("emit the earlier turn first") == 1


def test_a_run_that_is_resumed_after_each_turn_trains_the_same():
    samples, saved = [], None
    for version in range(3):
        pipeline, sampler = start(Game(), groups_per_update=1, segment_tokens=1)
        sampler.version = version
        assert not (saved and pipeline.restore(saved))
        samples += next_samples(pipeline, sampler)
        saved = pipeline.snapshot()
        pipeline.close()
    assert advantages_by_letter(samples, sampler) == OWN


# Two episodes of three turns and one of two. Each reply is its own letter twice.
EPISODES = "ACE", "BDF", "GH"


@dataclasses.dataclass(frozen=True)
class Chats(System):
    group_of: object

    async def rollout(self, ctx, task):
        episodes = []
        for letters in EPISODES:
            turns = []
            for letter in letters:
                turns += await ctx.generate(PLAYER, [*turns[-1:], user(f"Say {letter}.")])
            episodes.append(turns)
        ctx.emit(self.group_of(episodes))


def echo(role, prompt, index):
    return 2 * prompt.rpartition("Say ")[2][0]


def batch_of(group_of, **settings):
    pipeline, sampler = start(Chats(group_of), echo, synchronous=True, **settings)
    roll_out_until_update(pipeline, sampler)
    return pipeline.take_batch(), sampler


def assert_advantages(group_of, expected, **settings):
    batch, sampler = batch_of(group_of, **settings)
    [samples] = batch.samples
    found = advantages_by_letter(samples, sampler)
    assert found == {
        letter: pytest.approx([value, value], abs=1e-6) for letter, value in expected.items()
    }


def by_turn(episodes):
    return Group.score_turns(episodes, [[6, 0, 4], [0, -1, 4], [0, 1]], discount=0.5)


# With a discount of a half, the returns are     and less their mean at each place
#   A C E    7     2    4                          13/3   2/3    1
#   B D F    0.5   1    4                         -13/6  -1/3    1
#   G H      0.5   1   (1)                        -13/6  -1/3  (-2)
# The nine squares add up to 209/6, so their root mean square is 1.967326.
# The episodes earn 10, 3 and 1, whose deviation is 3.858612.
CENTRED = {
    **{"A": 13 / 3, "C": 2 / 3, "E": 1},
    **{"B": -13 / 6, "D": -1 / 3, "F": 1},
    **{"G": -13 / 6, "H": -1 / 3},
}


@pytest.mark.parametrize(
    ("advantage", "scale"),
    [("centred", 1), ("grpo", 1 / 1.967326), ("rloo", 3 / 2), ("batch", 1 / 1.967326)],
)
def test_hand_worked_advantages_of_each_token_in_a_three_turn_chat(advantage, scale):
    expected = {letter: scale * value for letter, value in CENTRED.items()}
    assert_advantages(by_turn, expected, advantage=advantage)


def test_the_learners_row_holds_each_chat_once_and_each_reply_as_a_target_once():
    batch, sampler = batch_of(by_turn, advantage="centred")
    [samples] = batch.samples
    [packed] = pack(samples, [1.0] * len(samples), [1024], rows=1)
    row, decode = packed.batch, sampler.tokenizer.decode
    text = decode(row.tokens[0, : packed.used_tokens])
    for token, name in (("<|im_start|>", "["), ("<|im_end|>", "]"), ("\n", " ")):
        text = text.replace(token, name)
    assert text == (
        "[user Say A.] [assistant AA] [user Say C.] [assistant CC] [user Say E.] [assistant EE"
        "B.] [assistant BB] [user Say D.] [assistant DD] [user Say F.] [assistant FF"
        "G.] [assistant GG] [user Say H.] [assistant HH"
    )
    is_target = row.targets.weight[0] > 0
    assert decode(row.labels[0, is_target]).replace("<|im_end|>", "]") == "AA]CC]EE]BB]DD]FF]GG]HH]"
    first_chat = [13 / 3] * 3 + [2 / 3] * 3 + [1] * 3
    assert row.targets.advantage[0, :9].tolist() == pytest.approx(first_chat)
    # GSPO and --loss_mean=sample take each turn as a sample.
    assert row.targets.response[0, :9].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_the_logs_count_an_episode_once_and_hold_each_turn_once():
    batch, _ = batch_of(by_turn)
    assert batch.metrics["reward/player"] == pytest.approx((10 + 3 + 1) / 3)
    [group] = batch.groups
    first, second, third = group.replies[:3]
    assert [each["turn_reward"] for each in group.replies] == [6, 0, 4, 0, -1, 4, 0, 1]
    assert (second["follows"], third["follows"]) == (first["id"], second["id"])
    assert third["earlier"] == [] and "".join(group.prompts).count("Say A") == 1


ROOT_2 = 2**0.5
WHOLE = dict.fromkeys("ACE", ROOT_2) | dict.fromkeys("BDFGH", -1 / ROOT_2)


@pytest.mark.parametrize(
    "group_of",
    [
        lambda chats: Group.score_episodes([[], *chats], [9, 1, 0, 0]),
        lambda chats: Group.score_episodes([chat[-1:] for chat in chats], [1, 0, 0]),
        lambda chats: Group.score_episodes(chats, [3, 2, 2], correct=[True] * 3),
        lambda chats: Group.score_turns([[], *chats], [[], [0, 0, 1], [0, 0, 0], [0, 0]]),
    ],
    ids=["every turn", "the last turns", "all are right", "a reward only at the end"],
)
def test_each_turn_gets_its_episodes_advantage(group_of):
    assert_advantages(group_of, WHOLE)


def test_an_episode_of_two_conversations_counts_once_and_has_a_sample_for_each():
    def group_of(chats):
        return Group.score_episodes([chats[0] + chats[1], chats[2]], [1, 0])

    assert_advantages(group_of, dict.fromkeys("ACEBDF", 1) | dict.fromkeys("GH", -1))
    batch, _ = batch_of(group_of)
    assert len(batch.samples[0]) == 3 and batch.metrics["reward/player"] == 0.5


def test_a_turn_that_its_episode_continues_twice_trains_once():
    @dataclasses.dataclass(frozen=True)
    class Forks(System):
        async def rollout(self, ctx, task):
            a, b = [(await ctx.generate(PLAYER, [user(f"Say {x}.")]))[0] for x in "AB"]
            c, d = [(await ctx.generate(PLAYER, [a, user(f"Say {x}.")]))[0] for x in "CD"]
            ctx.emit(Group.score_episodes([[a, c, d], [b]], [1, 0]))

    pipeline, sampler = start(Forks(), echo, synchronous=True)
    found = advantages_by_letter(next_samples(pipeline, sampler), sampler)
    assert found == {"A": [1, 1], "C": [1, 1], "D": [1, 1], "B": [-1, -1]}


def test_failing_early_escapes_no_cost_and_an_outage_leaves_its_episode_out():
    def group_of(chats):
        return Group.score_turns(chats, [[-1, -1, -1], [5, None, 5], [9, Group.failure()]])

    # The failure's returns are twice those of the only episode that finished: -6, -4 and (-2).
    expected = {"A": 1.5, "C": 1, "E": 0.5, "G": -1.5, "H": -1}
    assert_advantages(group_of, expected, advantage="centred")


def test_returns_that_differ_only_by_rounding_train_nothing():
    def rollout(ctx, task):
        return Chats(
            lambda chats: Group.score_turns(chats, [[0, 0, 0.1 + 0.2], [0, 0, 0.3], [0, 0.3]])
        ).rollout(ctx, task)

    [group] = play(rollout, TASK, echo).groups
    assert group.flat


def test_batch_divides_by_the_deviation_of_the_returns_also_after_a_snapshot():
    rewards = [[0.1, 0.2, 0], [0, 0, 0.3], [0.3, 0]]  # whose totals differ only by rounding
    system = Chats(lambda chats: Group.score_turns(chats, rewards))
    sampler = ScriptedSampler(echo)
    [group] = play(system.rollout, TASK, echo).groups
    queued = ScoredGroup.of(with_estimator(group, "batch"), "?", sampler.rollout_config.chat, True)
    [read] = batch_normalised(stored_and_read(queue=[queued]).queue)
    expected = [0, 0.3062, -0.9186, 0, 1.2247, 1.8371, 0, -1.5309]
    assert [each.advantage for each in read.samples] == pytest.approx(expected, abs=1e-4)

    # A stored group with no deviation has that of its rewards, here 1 about a mean of 4.3.
    row = {"task": 0, "role": group.role, "question": "?", "prompts": [], "baseline": [3.3, 5.3]}
    old = ScoredGroup.from_row(row | {"replies": [{"advantage": 1}]}, [])
    _, old = batch_normalised([queued, old])
    assert old.replies[0]["advantage"] == pytest.approx(0.4852, abs=1e-4)


@pytest.mark.parametrize("advantage", ["grpo", "rloo", "batch"])
def test_a_systems_own_advantages_are_trained_as_they_are(advantage):
    own = dict(zip("".join(EPISODES), [0.5, -2, 0, 3, 1, 1, -1, 7], strict=True))
    assert_advantages(
        lambda chats: by_turn(chats).with_advantages(list(own.values())), own, advantage=advantage
    )


@pytest.mark.parametrize(
    ("group_of", "message"),
    [
        (lambda chats: Group.score_episodes(chats, [1, 0]), "a value for each episode: 2 for 3"),
        (lambda chats: Group.score_episodes([[], []], [1, 0]), "at least one turn"),
        (lambda chats: Group.score_turns(chats, [[1], [0], [0]]), "each turn needs a reward"),
        (lambda chats: Group.score_turns(chats[2:], [[0, float("nan")]]), "finite numbers"),
        (lambda chats: Group.score_turns(chats[2:], [[0, 1]], discount=2), "from 0 to 1"),
        (lambda chats: by_turn(chats).with_advantages([1]), "8 turns need as many"),
    ],
)
def test_a_group_that_does_not_fit_its_rewards_is_refused(group_of, message):
    with pytest.raises(ValueError, match=message):
        play(Chats(group_of).rollout, TASK, echo)
