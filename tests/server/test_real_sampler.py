"""`marsjax serve` on the real sampler, with a model whose reply a word in the prompt fixes."""

import pytest

from marsjax.commands import serve
from tests.support.agents import chat, said
from tests.support.commands import CASES
from tests.support.scripted import user

TIDE_AT = {"type": "function", "function": {"name": "tide_at", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def url():
    limits = "--solver_max_prompt_tokens=320", "--solver_max_tokens=16", "--slots=2"
    flags = f"--model={CASES}/chat_models/scripted", "--system=single", "--port=0", *limits
    with serve.serving(serve.PARSER.config_from_flags([*flags, "--decode_steps=4"])) as (url, _):
        yield url


def test_text_and_a_call_never_share_a_delta(url):
    stream = chat(url, [user("TIDE")], "solver", tools=[TIDE_AT], stream=True)
    deltas = [chunk.choices[0].delta for chunk in stream]
    assert (
        "".join(delta.content or "" for delta in deltas).split() == "Checking. Back soon.".split()
    )
    [calling] = [delta for delta in deltas if delta.tool_calls]
    assert [call.function.name for call in calling.tool_calls] == [
        "tide_at"
    ] and not calling.content


def test_a_stop_string_in_the_thinking_ends_nothing(url):
    message = chat(url, [user("PLAN")], "solver", stop=["Result:"]).choices[0].message
    assert message.content == "Use the ruler now"
    assert message.reasoning == message.reasoning_content == "I stop before Result: myself."


def test_a_stream_has_the_logprobs_of_the_whole_reply(url):
    whole = chat(url, [user("PLAN")], "solver", logprobs=True)
    listed = whole.choices[0].logprobs.content
    assert len(listed) == whole.usage.completion_tokens
    assert "Use the ruler now" in "".join(each.token for each in listed)
    chunks = chat(url, [user("PLAN")], "solver", logprobs=True, stream=True)
    parts = [chunk.choices[0].logprobs for chunk in chunks]
    streamed = [each for part in filter(None, parts) for each in part.content]
    assert [each.token for each in streamed] == [each.token for each in listed]
    assert [each.logprob for each in streamed] == pytest.approx(
        [each.logprob for each in listed], abs=1e-4
    )


def test_a_first_line_keeps_its_indent(url):
    assert said(url, [user("BODY")], model="solver") == "    total = n * 2\n    return total"


@pytest.mark.parametrize(
    "fields", [{"reasoning": "A greeting."}, {"provider_specific_fields": {"refusal": None}}]
)
def test_a_client_may_send_back_what_it_has_kept_of_a_reply(url, fields):
    messages = [user("Ready?"), {"role": "assistant", "content": "Yes.", **fields}, user("Go on.")]
    assert said(url, messages, model="solver") == "Noted here."
