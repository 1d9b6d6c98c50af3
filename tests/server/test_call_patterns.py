"""The ordinary ways of calling OpenAI's client, and what they ask of the sampler."""

import json

import openai
import pydantic
import pytest

from marsjax import Role, Single
from marsjax.testing import byte_tokenizer
from tests.support.agents import ADD, CALL, CLIENT, TOOL_TEMPLATE, served
from tests.support.scripted import user


class Sum(pydantic.BaseModel):
    total: int = pydantic.Field(description="All of it.")


class Terms(pydantic.BaseModel):
    a: int
    b: int


SUM, TERMS = '{"total": 4}', '{"a": 2, "b": 2}'
STRICT_ADD = openai.pydantic_function_tool(Terms, name="add")
FLAT_ADD = {"type": "function", **ADD["function"]}
OTHER = {"type": "function", "function": {"name": "other"}}
NAMED = {"type": "function", "function": {"name": "add"}}
FLAT_NAMED = {"type": "function", "name": "add"}
ONLY_ADD = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
FLAT_ONLY_ADD = {"type": "allowed_tools", "mode": "required", "tools": [FLAT_NAMED]}
THINKING_TEMPLATE = TOOL_TEMPLATE + "{% if not enable_thinking %}<think></think>{% endif %}"


def echo(role, prompt, index):
    return prompt.split("#")[1]


@pytest.fixture(scope="module")
def server():
    with served(Single(), echo, byte_tokenizer(THINKING_TEMPLATE)) as (url, sampler):
        yield CLIENT.with_options(base_url=url), sampler


def chat(client, reply, **settings):
    return client.chat.completions.create(model="solver", messages=[user(f"#{reply}#")], **settings)


def chat_text(client, reply, **settings):
    return chat(client, reply, **settings).choices[0].message.content


def chat_call(client, reply, **settings):
    return chat(client, reply, **settings).choices[0].message.tool_calls[0].function.arguments


def chat_function(client, reply, **settings):
    [choice] = chat(client, reply, **settings).choices
    assert choice.finish_reason == "function_call" and not choice.message.tool_calls
    return choice.message.function_call.arguments


def streamed_function(client, reply, **settings):
    deltas = [chunk.choices[0].delta for chunk in chat(client, reply, stream=True, **settings)]
    return "".join(delta.function_call.arguments for delta in deltas if delta.function_call)


def parsed_in(message):
    return message.parsed or message.tool_calls[0].function.parsed_arguments


def chat_parse(client, reply, **settings):
    request = {"model": "solver", "messages": [user(f"#{reply}#")], **settings}
    return parsed_in(client.chat.completions.parse(**request).choices[0].message)


def chat_stream(client, reply, **settings):
    request = {"model": "solver", "messages": [user(f"#{reply}#")], **settings}
    with client.chat.completions.stream(**request) as stream:
        return parsed_in(stream.get_final_completion().choices[0].message)


def response_text(client, reply, **settings):
    return client.responses.create(model="solver", input=f"#{reply}#", **settings).output_text


def response_call(client, reply, **settings):
    [call] = client.responses.create(model="solver", input=f"#{reply}#", **settings).output
    return call.arguments


def response_parse(client, reply, **settings):
    response = client.responses.parse(model="solver", input=f"#{reply}#", **settings)
    return response.output_parsed or response.output[0].parsed_arguments


def response_stream(client, reply, **settings):
    with client.responses.stream(model="solver", input=f"#{reply}#", **settings) as stream:
        response = stream.get_final_response()
    return response.output_parsed or response.output[0].parsed_arguments


FREE = [
    (chat_text, "hi", {"temperature": 0.7, "top_p": 0.9, "max_tokens": 9, "seed": 1}, "hi"),
    (chat_text, "hi", {"frequency_penalty": 0.0, "presence_penalty": 0.0, "n": 1}, "hi"),
    (chat_text, "hi", {"response_format": {"type": "text"}, "modalities": ["text"]}, "hi"),
    (chat_text, "hi", {"reasoning_effort": "high", "verbosity": "medium"}, "hi"),
    (chat_text, "hi", {"store": True, "metadata": {"a": "b"}, "service_tier": "auto"}, "hi"),
    (chat_text, "hi", {"prompt_cache_key": "k", "prompt_cache_retention": "24h"}, "hi"),
    (chat_text, "hi", {"prediction": {"type": "content", "content": "ho"}}, "hi"),
    (chat_text, "hi", {"stream_options": {"include_obfuscation": False}}, "hi"),
    (chat_text, "hi", {"tools": [], "tool_choice": "auto", "logprobs": True}, "hi"),
    (chat_text, "hi</code>!", {"stop": ["Observation:", "</code>"]}, "hi"),
    (chat_text, CALL, {"tools": [STRICT_ADD], "tool_choice": "none"}, CALL),
    (chat_call, CALL, {"tools": [ADD], "parallel_tool_calls": False}, TERMS),
    (chat_function, CALL * 2, {"functions": [ADD["function"]]}, TERMS),
    (streamed_function, CALL, {"functions": [ADD["function"]]}, TERMS),
    (response_text, "hi", {"instructions": "Be kind.", "max_output_tokens": 16}, "hi"),
    (response_text, "hi", {"store": False, "include": ["reasoning.encrypted_content"]}, "hi"),
    (response_text, "hi", {"reasoning": {"effort": "low", "summary": "auto"}}, "hi"),
    (response_text, "hi", {"text": {"format": {"type": "text"}, "verbosity": "low"}}, "hi"),
    (response_text, "hi", {"truncation": "disabled", "background": False, "user": "me"}, "hi"),
    (response_call, CALL, {"tools": [FLAT_ADD | {"strict": None}]}, TERMS),
]
CONSTRAINED = [
    (chat_text, SUM, {"response_format": {"type": "json_object"}, "stop": ":"}, SUM),
    (chat_parse, f"<think>so</think>{SUM}", {"response_format": Sum}, Sum(total=4)),
    (chat_stream, SUM, {"response_format": Sum, "tools": [STRICT_ADD]}, Sum(total=4)),
    (chat_stream, CALL, {"response_format": Sum, "tools": [STRICT_ADD]}, Terms(a=2, b=2)),
    (chat_parse, CALL, {"tools": [STRICT_ADD]}, Terms(a=2, b=2)),
    (chat_call, CALL, {"tools": [ADD], "tool_choice": "required"}, TERMS),
    (chat_call, CALL, {"tools": [OTHER, ADD], "tool_choice": NAMED}, TERMS),
    (chat_call, CALL, {"tools": [OTHER, ADD], "tool_choice": ONLY_ADD}, TERMS),
    (
        chat_function,
        CALL,
        {"functions": [ADD["function"]], "function_call": {"name": "add"}},
        TERMS,
    ),
    (response_text, SUM, {"text": {"format": {"type": "json_object"}}}, SUM),
    (response_parse, SUM, {"text_format": Sum}, Sum(total=4)),
    (response_stream, f"<think>so</think>{SUM}", {"text_format": Sum}, Sum(total=4)),
    (response_parse, CALL, {"tools": [STRICT_ADD]}, Terms(a=2, b=2)),
    (response_stream, CALL, {"tools": [STRICT_ADD], "text_format": Sum}, Terms(a=2, b=2)),
    (response_call, CALL, {"tools": [FLAT_ADD], "tool_choice": FLAT_NAMED}, TERMS),
    (response_call, CALL, {"tools": [FLAT_ADD], "tool_choice": FLAT_ONLY_ADD}, TERMS),
]


@pytest.mark.parametrize(
    ("call", "reply", "settings", "expected", "is_constrained"),
    [(*row, False) for row in FREE] + [(*row, True) for row in CONSTRAINED],
)
def test_an_ordinary_call_works_and_is_constrained_only_if_it_asks(
    server, call, reply, settings, expected, is_constrained
):
    client, sampler = server
    assert call(client, reply, **settings) == expected
    assert (sampler.requests[-1].grammar is not None) == is_constrained
    assert "strict" not in sampler.prompts("solver")[-1]


def test_a_chosen_tool_is_the_only_one_in_the_grammar_but_not_in_the_prompt(server):
    client, sampler = server
    chat(client, CALL, tools=[OTHER, ADD], tool_choice=NAMED)
    assert "other" in sampler.prompts("solver")[-1]
    assert "add" in sampler.requests[-1].grammar.text
    assert "other" not in sampler.requests[-1].grammar.text


@pytest.mark.parametrize(
    ("effort", "role_thinks", "thinks"),
    [("none", True, False), ("minimal", True, False), ("low", True, True), ("high", False, False)],
)
def test_the_least_efforts_turn_thinking_off(effort, role_thinks, thinks):
    system = Single(solver=Role("solver", thinking=role_thinks))
    with served(system, echo, byte_tokenizer(THINKING_TEMPLATE)) as (url, sampler):
        client = CLIENT.with_options(base_url=url)
        chat(client, "hi", reasoning_effort=effort)
        response_text(client, "hi", reasoning={"effort": effort})
    assert {prompt.endswith("assistant\n") for prompt in sampler.prompts("solver")} == {thinks}


def test_the_schema_and_the_verbosity_join_the_system_messages(server):
    client, sampler = server
    messages = [{"role": "developer", "content": "Be right."}, user(f"#{SUM}#")]
    client.responses.parse(
        model="solver",
        instructions="Be kind.",
        input=messages,
        text_format=Sum,
        text={"verbosity": "low"},
    )
    [system] = [m for m in sampler.prompts("solver")[-1].split("<|im_start|>") if "system" in m]
    kind, right, schema, brief = system.removesuffix("<|im_end|>\n").split("\n\n")
    assert (kind, right, brief) == ("system\nBe kind.", "Be right.", "Keep your reply brief.")
    assert json.loads(schema.partition(": ")[2])["properties"]["total"]["description"]


def test_a_template_that_drops_system_messages_still_shows_the_schema():
    template = TOOL_TEMPLATE.replace("m in messages", "m in messages if m.role != 'system'")
    with served(Single(), echo, byte_tokenizer(template)) as (url, sampler):
        chat_parse(CLIENT.with_options(base_url=url), SUM, response_format=Sum)
    assert "All of it." in sampler.prompts("solver")[0]


def test_call_markup_in_a_json_string_stays_content():
    markup = "<tool_call><function=add></function></tool_call>"
    template = TOOL_TEMPLATE.replace('{"name": ...}', "<function=f>")
    reply = json.dumps({"note": markup})
    settings = {"tools": [ADD], "response_format": {"type": "json_object"}}
    with served(Single(), echo, byte_tokenizer(template)) as (url, _):
        client = CLIENT.with_options(base_url=url)
        assert chat_call(client, reply, tools=[ADD]) == "{}"
        assert chat_text(client, reply, **settings) == reply
        chunks = chat(client, reply, stream=True, **settings)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply


def test_unfinished_json_is_cut_off(server):
    with pytest.raises(openai.LengthFinishReasonError):
        chat_parse(server[0], '{"total": ', response_format=Sum)


def test_a_schema_that_cannot_be_enforced_is_refused_unless_its_tool_is_not_strict(server):
    client, _ = server
    schema = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}
    named = {"name": "bad", "schema": schema}
    tool = {"type": "function", "name": "add", "parameters": {"type": "object", "not": {"a": 1}}}
    tool["parameters"]["properties"] = {"a": {"type": "array", "contains": {}}}
    for param, call, settings in (
        (
            "response_format",
            chat,
            {"response_format": {"type": "json_schema", "json_schema": named}},
        ),
        ("text.format", response_text, {"text": {"format": {"type": "json_schema", **named}}}),
        ("tools", response_text, {"tools": [tool | {"strict": True}]}),
    ):
        with pytest.raises(openai.BadRequestError, match="cannot be enforced") as caught:
            call(client, "hi", **settings)
        assert caught.value.param == param
    assert response_call(client, CALL, tools=[tool], tool_choice="required") == TERMS


def test_logprobs_are_those_of_every_sampled_token_streamed_or_not(server):
    client, _ = server
    whole = chat(client, "<think>a</think>🙂 ab", logprobs=True, n=2)
    tokens = ["<think>", "a", "</think>", "", "", "", "🙂", " ", "ab", "<|im_end|>"]
    listed = whole.choices[1].logprobs.content
    assert [(each.token, each.logprob) for each in listed] == [(token, -1) for token in tokens]
    assert whole.usage.completion_tokens_details.reasoning_tokens == 6
    messages = [user("#<think>a</think>🙂 ab#")]
    with client.chat.completions.stream(model="solver", messages=messages, logprobs=True) as stream:
        assert stream.get_final_completion().choices[0].logprobs.content == listed
    assert chat(client, "hi").choices[0].logprobs is None


def test_the_result_of_a_function_in_the_earlier_form_is_a_tools(server):
    client, sampler = server
    calling = {"role": "assistant", "function_call": {"name": "add", "arguments": TERMS}}
    messages = [user("#ok#"), calling, {"role": "function", "name": "add", "content": "4"}]
    client.chat.completions.create(model="solver", messages=messages, functions=[ADD["function"]])
    assert "</tool_call><|im_end|>\n<|im_start|>tool\n4<" in sampler.prompts("solver")[-1]


def test_a_base_url_that_names_a_model_answers_to_any_name(server):
    client, _ = server
    assert client.models.retrieve("solver").id == "solver"
    with pytest.raises(openai.NotFoundError, match="/solver/v1"):
        client.models.retrieve("gpt-4o")
    for name in ("solver", "system"):
        own = client.with_options(base_url=client.base_url.join(f"/{name}/v1"))
        assert [model.id for model in own.models.list()] == [name]
        assert own.models.retrieve("openai/gpt-4o").id == "openai/gpt-4o"
        response = own.responses.create(model="gpt-4o", input="#hi#")
        assert (response.model, response.output_text) == ("gpt-4o", "hi")
    with pytest.raises(openai.NotFoundError, match="no model 'other'"):
        client.with_options(base_url=client.base_url.join("/other/v1")).models.list()
