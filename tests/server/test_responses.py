"""The Responses API of `marsjax serve` on scripted replies, through the real client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from marsjax import Single
from marsjax.server import app, stored
from marsjax.testing import Truncated, byte_tokenizer
from tests.support.agents import CALL, CLIENT, TOOL_TEMPLATE, served
from tests.support.scripted import user

ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": False}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TEMPLATE = TOOL_TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
LOGPROBS = {"include": ["message.output_text.logprobs"]}


def echo(role, prompt, index):
    """Says what the prompt has between its last two # signs."""
    text = prompt.split("#")[-2]
    return Truncated(text) if text.endswith("cut") else text


@pytest.fixture(scope="module")
def server():
    with served(Single(), echo, byte_tokenizer(TEMPLATE)) as (url, sampler):
        yield CLIENT.with_options(base_url=url).responses, sampler


def essence(response):
    """Each item's kind and text."""
    found = []
    for item in response.output:
        if item.type == "function_call":
            found.append((item.name, json.loads(item.arguments)))
        else:
            parts = item.content or item.summary
            found += [(part.type.removesuffix("_text"), part.text) for part in parts]
    return found


def streamed(responses, reply, **settings):
    """Returns a stream's events, which are checked against the client's types and each other."""
    request = {"model": "solver", "input": f"#{reply}#", **settings}
    with responses.with_streaming_response.create(stream=True, **request) as raw:
        lines = [line.partition(": ")[2] for line in raw.iter_lines() if line]
    events = [EVENT.validate_json(data) for data in lines[1::2]]
    assert [event.type for event in events] == lines[::2]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    return events


ADDING = "add", {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("reply", "settings", "items"),
    [
        (" naïve 🙂 text \n", {}, [("output", "naïve 🙂 text")]),
        ("", {}, [("output", "")]),
        ("<think>so</think>\n\nyes", {}, [("reasoning", "so"), ("output", "yes")]),
        ("<think>so</think>", {}, [("reasoning", "so"), ("output", "")]),
        (
            "<think>so</think>yes",
            {"reasoning": {"summary": "auto"}},
            [("summary", "so"), ("output", "yes")],
        ),
        (f"{CALL}\n{CALL}", {"tools": [ADD]}, [ADDING, ADDING]),
        (f"{CALL}\n{CALL}", {"tools": [ADD], "parallel_tool_calls": False}, [ADDING]),
        (
            f"<think>so</think>Wait.{CALL} Done.",
            {"tools": [ADD]},
            [("reasoning", "so"), ("output", "Wait. Done."), ADDING],
        ),
        ("it was cut", {}, [("output", "it was cut")]),
        ("<think>it was cut", {}, [("reasoning", "it was cut")]),
    ],
)
def test_a_stream_builds_the_whole_response(server, reply, settings, items):
    responses, _ = server
    raw = responses.with_raw_response.create(model="solver", input=f"#{reply}#", **settings)
    whole, events = Response.model_validate_json(raw.text), streamed(responses, reply, **settings)
    last = events[-1].response
    assert essence(whole) == essence(last) == items and whole.usage == last.usage
    status = "incomplete" if reply.endswith("cut") else "completed"
    assert whole.status == whole.output[-1].status == status
    assert events[-1].type == f"response.{status}"
    assert bool(whole.incomplete_details) == (status == "incomplete")
    deltas = [""] * len(items)
    for event in (event for event in events if event.type.endswith(".delta")):
        deltas[event.output_index] += event.delta
    assert deltas == [text if isinstance(text, str) else json.dumps(text) for _, text in items]


def test_the_events_come_in_openais_order_while_the_reply_is_decoded(server):
    kinds = [e.type for e in streamed(server[0], f"<think>hm</think>Okay.{CALL}", tools=[ADD])]

    def text_item(name, pieces):
        text = [f"{name}.delta"] * pieces + [f"{name}.done"]
        inner = ["content_part.added", *text, "content_part.done"]
        return ["output_item.added", *inner, "output_item.done"]

    arguments = "function_call_arguments.delta", "function_call_arguments.done"
    assert [kind.removeprefix("response.") for kind in kinds] == [
        *("created", "in_progress"),
        *text_item("reasoning_text", 2),
        *text_item("output_text", 5),
        *("output_item.added", *arguments, "output_item.done"),
        "completed",
    ]


def test_text_that_a_late_tag_makes_thinking_is_taken_back(server):
    responses, sampler = server
    response = streamed(responses, "so then</think>yes")[-1].response
    assert essence(response) == [("output", ""), ("reasoning", "so then"), ("output", "yes")]
    responses.create(model="solver", input="#ok#", previous_response_id=response.id)
    assert sampler.prompts("solver")[-1].count("assistant\n") == 2
    assert "assistant\nso then|yes<" in sampler.prompts("solver")[-1]


def test_usage_counts_the_thinking_and_logprobs_spell_the_reply(server):
    responses, sampler = server
    reply = "<think>so</think>é!"
    whole = responses.create(model="solver", input=f"#{reply}#", **LOGPROBS)
    usage, logprobs = whole.usage, whole.output[-1].content[0].logprobs
    assert (usage.input_tokens, usage.output_tokens) == (len(sampler.requests[-1].prompt), 8)
    assert usage.output_tokens_details.reasoning_tokens == 4
    assert [each.logprob for each in logprobs] == [-1] * 8
    assert b"".join(bytes(each.bytes) for each in logprobs).decode() == f"{reply}<|im_end|>"
    deltas = [e for e in streamed(responses, reply, **LOGPROBS) if "output_text.delta" in e.type]
    assert [each.token for e in deltas for each in e.logprobs] == [each.token for each in logprobs]


def test_every_way_of_going_on_gives_the_same_prompt(server):
    responses, sampler = server
    settings = {"model": "solver", "instructions": "Be kind.", "tools": [ADD]}
    question = user(f"#<think>so</think>Wait.{CALL}{CALL}#")
    first = responses.create(input=[question], **settings)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(
            first.output[2:], ["4", [{"type": "input_text", "text": "#ok#"}]], strict=True
        )
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    responses.create(input=results, previous_response_id=first.id, **settings)
    responses.create(input=[question, *first.output, *results], **settings)
    responses.create(input=[question, *references, *results], **settings)
    [prompt] = set(sampler.prompts("solver")[-3:])
    assert prompt.count("Be kind.") == 1 and prompt.count("assistant\n") == 2
    assert "assistant\nso|Wait.<tool_call>" in prompt and "tool\n|4<" in prompt

    responses.create(model="solver", input="#ok#", previous_response_id=first.id)
    assert "Be kind." not in sampler.prompts("solver")[-1]


def test_a_response_that_was_not_stored_or_was_dropped_is_not_found(server, monkeypatch):
    responses, _ = server
    monkeypatch.setattr(stored, "MAX_STORED_BYTES", 6000)
    unstored = responses.create(model="solver", input="#a#", store=False)
    oldest, *_, newest = [responses.create(model="solver", input=f"#{n}#") for n in range(6)]
    for name in (unstored.id, oldest.id, "resp_unknown"):
        with pytest.raises(openai.BadRequestError) as caught:
            responses.create(model="solver", input="#b#", previous_response_id=name)
        assert caught.value.code == "previous_response_not_found"
    assert responses.create(model="solver", input=[], previous_response_id=newest.id).output


def test_a_response_that_is_often_continued_is_kept(server, monkeypatch):
    responses, _ = server
    monkeypatch.setattr(stored, "MAX_STORED_BYTES", 6000)
    root = responses.create(model="solver", input="#a#")
    for n in range(8):
        assert responses.create(model="solver", input=f"#{n}#", previous_response_id=root.id).output


def test_a_chain_is_held_once_and_loses_its_newest_end_first(monkeypatch):
    store, items = stored.StoredResponses(), []
    for index in range(100):
        items.append(user(f"{index:01000}"))
        store.add(items, {f"resp_{index}": -1})
    assert store.size < 100 * 2000 and store.conversation("resp_49") == items[:50]

    monkeypatch.setattr(stored, "MAX_STORED_BYTES", 20_000)
    store.add(items[:5], {"kept": -1})
    store.add(items, {"too long": -1})
    assert store.size <= 20_000 and store.conversation("kept") == items[:5]
    for name in ("too long", *(f"resp_{index}" for index in range(100))):
        found = store.conversation(name)
        assert found is None or found == items[: int(name.removeprefix("resp_")) + 1]


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"input": []}, "input", "needs at least one item"),
        ({"input": 3}, "input", "must be a string or a list"),
        ({"input": "x" * 5000}, "input", "is over 2048"),
        ({"input": ["hi"]}, "input[0]", "is a JSON object"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "'web_search_call' is not"),
        ({"input": [user([{"type": "input_image"}])]}, "input[0]", "'input_image' is not"),
        ({"input": [{"type": "function_call"}]}, "input[0]", "needs a function with a name"),
        ({"input": [{"type": "reasoning", "summary": "a"}]}, "input[0]", "a list of parts"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "'msg_1' was not found"),
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search' are not supported"),
        ({"tools": [ADD | {"parameters": []}]}, "tools", "need a JSON schema"),
        ({"tools": [ADD], "tool_choice": {"type": "mcp"}}, "tool_choice", "must be"),
        ({"include": ["file_search_call.results"]}, "include", "is not supported"),
        ({"top_logprobs": 3}, "top_logprobs", "is not supported"),
        ({"background": True}, "background", "is not supported"),
        ({"truncation": "auto"}, "truncation", "is not supported"),
        ({"conversation": "conv_1"}, "conversation", "is not supported"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "must be 'none', 'minimal'"),
        ({"max_output_tokens": 0}, "max_output_tokens", "must be from 1"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs both a schema"),
        ({"text": {"format": {"schema": {}}}}, "text.format", "needs both a schema"),
        ({"tools": [ADD | {"defer_loading": True}]}, "tools", "cannot have defer_loading"),
        ({"model": "system", "instructions": "Hi."}, "instructions", "by the model system"),
        ({"model": "system", **LOGPROBS}, "include", "by the model system"),
        ({"model": "system", "input": [user("a")] * 2}, "input", "one user's question"),
        ({"model": "system", "input": "x" * 5000}, "input", "is over 2048"),
    ],
)
def test_what_is_not_supported_is_refused_by_its_own_name(server, fields, param, named):
    with pytest.raises(openai.APIStatusError) as caught:
        server[0].create(model="solver", input="#a#", extra_body=fields)
    assert caught.value.status_code < 500
    assert caught.value.param == param and named in caught.value.body["message"]


def test_a_reference_cannot_be_repeated(server):
    [item] = server[0].create(model="solver", input="#a#").output
    with pytest.raises(openai.BadRequestError, match="a second time"):
        server[0].create(model="solver", input=[{"id": item.id}] * 2)


def test_the_system_answers_whole_or_streamed(server):
    assert server[0].create(model="system", input="#4#").output_text == "4"
    assert server[0].create(model="system", input="#cut#").status == "incomplete"
    with server[0].stream(model="system", input="#4#") as stream:
        assert stream.get_final_response().output_text == "4"


def test_an_error_after_a_stream_has_begun_is_an_event(server, monkeypatch, capsys):
    monkeypatch.setattr(app, "KEEP_ALIVE_SECONDS", 0)
    stream = server[0].create(model="solver", input="no mark", stream=True)
    with pytest.raises(openai.APIError, match="failed to answer"):
        list(stream)
