"""How an agent's calls of the Responses API, and its structured calls, are joined for training."""

import dataclasses
import gc
import itertools

import openai
import pytest

from marsjax import Role
from marsjax.server import chat_completions
from marsjax.server.answering import answer
from marsjax.server.requests import Refusal
from marsjax.server.stored import StoredResponses
from marsjax.testing import ScriptedSampler, byte_tokenizer, run_task
from tests.support.agents import ADD, CALL, CLIENT, TOOL_TEMPLATE, roll_out, said
from tests.support.scripted import user

END = "<|im_end|>"
TOOLS = [{"type": "function", **ADD["function"]}]


def respond(url, items, stream=False, **settings):
    responses = CLIENT.with_options(base_url=url).responses
    if not stream:
        return responses.create(model="any", input=items, **settings)
    with responses.stream(model="any", input=items, **settings) as events:
        return events.get_final_response()


@pytest.mark.parametrize("way", ["items", "no reasoning", "id", "streamed id"])
def test_three_responses_are_one_sample_of_the_sampled_tokens(way):
    def agent(task, urls):
        settings = {"tools": TOOLS, "instructions": "Add.", "stream": way == "streamed id"}
        items = [user("Q1")]
        for _ in range(3):
            response = respond(urls["agent"], items, **settings)
            if way.endswith("id"):
                items, settings["previous_response_id"] = [], response.id
            else:
                items += [i for i in response.output if way == "items" or i.type != "reasoning"]
            for call in (item for item in response.output if item.type == "function_call"):
                items += [{"type": "function_call_output", "call_id": call.call_id, "output": "4"}]
            if response.output_text == "Four.":
                items += [user("Q2")]
        return response.output_text == "Sure."

    replies = f"<think>hm</think>Wait. {CALL}{CALL}", "<think>so</think> Four.", "Sure."

    def script(role, prompt, index):
        return replies[prompt.count("assistant\n") - 1]

    rolled = roll_out(agent, script, byte_tokenizer(TOOL_TEMPLATE))
    assert rolled.groups[0].rewards == (1, 1)
    assert [trained for _, trained in rolled.samples()] == [END.join([*replies, ""])] * 2


def test_two_branches_from_one_response_train_it_once():
    def agent(task, urls):
        first = respond(urls["agent"], "Q1")
        for _ in range(2):
            respond(urls["agent"], "Q2", previous_response_id=first.id)
        return 1

    rolled = roll_out(agent, lambda role, prompt, index: "AB"["Q2" in prompt])
    assert [trained for _, trained in rolled.samples()] == [f"A{END}B{END}", f"B{END}"] * 2


def test_a_response_is_shared_by_a_rollouts_roles_and_by_no_other_rollout(tmp_path):
    def agent(task, urls):
        first = respond(urls["writer"], "Q1")
        (tmp_path / first.id).touch()
        respond(urls["critic"], "Q2", previous_response_id=first.id)
        codes = []
        for other in (path.name for path in tmp_path.iterdir() if path.name != first.id):
            try:
                respond(urls["critic"], "Q2", previous_response_id=other)
            except openai.BadRequestError as error:
                codes.append(error.code)
        return codes == ["previous_response_not_found"]

    def count_stores():
        gc.collect()
        return sum(type(each) is StoredResponses for each in gc.get_objects())

    before = count_stores()
    rolled = roll_out(agent, lambda role, prompt, index: role, roles=("writer", "critic"))
    assert [group.rewards for group in rolled.groups] == [(1, 1), (1, 1)]
    assert all("assistant\nwriter" in prompt for prompt in rolled.sampler.prompts("critic"))
    assert count_stores() <= before


def of_schema(name):
    schema = {"type": "object", "description": name}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("first", "second", "is_joined"),
    [
        (of_schema("one"), of_schema("one"), True),
        (of_schema("one"), of_schema("two"), False),
        ({}, of_schema("two"), False),
        (of_schema("one"), {}, False),
        ({"tools": [ADD]}, {"tools": [ADD], "tool_choice": "none"}, True),
    ],
)
def test_calls_join_only_if_the_prompt_shows_them_the_same_schema(first, second, is_joined):
    def agent(task, urls):
        reply = {"role": "assistant", "content": said(urls["agent"], [user("Q1")], **first)}
        return said(urls["agent"], [user("Q1"), reply, user("Q2")], **second) == "{ }"

    rolled = roll_out(agent, lambda role, prompt, index: "{ }" if "Q2" in prompt else "{}")
    turns = ["{}" + END, "{ }" + END]
    assert [text for _, text in rolled.samples()] == (["".join(turns)] if is_joined else turns) * 2
    shown = [name for name in ("one", "two") if f'"{name}"' in rolled.samples()[-1][0]]
    assert shown == [name for name in ("one", "two") if second == of_schema(name)]


def test_a_schema_that_cannot_be_enforced_is_the_agents_error_and_not_the_runs():
    def agent(task, urls):
        said(urls["agent"], [user("Q1")])
        text = {"format": {"type": "json_schema", "schema": {"$ref": "#/nowhere"}}}
        try:
            respond(urls["agent"], "Q2", text=text)
        except openai.BadRequestError as error:
            return error.param == "text.format"

    assert roll_out(agent, lambda role, prompt, index: "A").groups[0].rewards == (1, 1)


def test_a_role_on_an_endpoint_refuses_logprobs_instead_of_giving_zeros():
    sampler = ScriptedSampler(lambda role, prompt, index: "A")
    endpoints = {"remote": lambda *_: pytest.fail("the endpoint was called")}
    sampler.rollout_config = dataclasses.replace(sampler.rollout_config, endpoints=endpoints)
    request, _ = chat_completions.read(b'{"messages": [{"role": "assistant"}], "logprobs": true}')

    async def main(ctx):
        with pytest.raises(Refusal, match="logprobs are not supported by remote"):
            await answer(ctx, Role("remote"), request, print, sampling={}, seed=None)
        return await answer(ctx, Role("local"), request, print, sampling={}, seed=None)

    completion, _, _ = run_task(main, sampler)
    assert [each["logprob"] for each in completion.logprobs[0]] == [-1, -1]


def test_a_call_goes_on_from_its_own_reply_among_those_that_say_the_same():
    def agent(task, urls):
        _, second = (respond(urls["agent"], "Q1") for _ in range(2))
        respond(urls["agent"], "Q2", previous_response_id=second.id)
        return 1

    numbers = itertools.count()
    rolled = roll_out(agent, lambda *_: f"<think>{next(numbers)}</think>yes")
    first, joined = rolled.groups[0].turns[:2]
    assert len(joined.conversation) == 2
    assert int(joined.conversation[0].thinking) > int(first.thinking)


def test_a_call_that_switches_thinking_starts_a_sample_and_is_warned_of(capsys):
    def agent(task, urls):
        first = respond(urls["agent"], "Q1", reasoning={"effort": "none"})
        respond(urls["agent"], "Q2", previous_response_id=first.id)
        return 1

    template = "{{ 'on' if enable_thinking else 'off' }}" + TOOL_TEMPLATE
    rolled = roll_out(agent, lambda *_: "yes", byte_tokenizer(template))
    assert [text.partition("<")[0] for text, _ in rolled.samples()] == ["off", "on"] * 2
    assert capsys.readouterr().err.count("turns the thinking of agent off") == 1
