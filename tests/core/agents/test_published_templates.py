"""With each published chat template, rollouts, clients and the warm start get its own tokens."""

import functools
import json
import random
import re

import pytest

from marsjax import MarsjaxError, Research, Role, Single, Task
from marsjax.core.agents.context import demonstration_row
from marsjax.core.agents.samples import to_sample
from marsjax.data.chat_rows import read_chat
from marsjax.data.demonstrations import chat_of, demonstrated_sample
from marsjax.models.tokenizer import template_end_tokens
from marsjax.testing import run_task
from tests.support.agents import CLIENT, StoppingSampler, chat, roll_out, served
from tests.support.calls import random_call
from tests.support.scripted import user
from tests.support.tokenizers import published_tokenizer

XML = ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6"]
GEMMA_4 = ["gemma4_v5", "gemma4_v10"]
WITH_TOOLS = ["Qwen2.5", "Qwen3", "smollm3", *XML, *GEMMA_4]
ONE_OF_EACH = ["smollm3", "qwen3_5_nothink", "gemma3", "gemma4_v10"]
ROLE = Role("solver", max_prompt_tokens=10**5)


def tool(name, description="Looks it up.", **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool("tide", port="string", high="boolean"), tool("moon", day="integer")]
TIDE = {"name": "tide", "arguments": {"high": True, "port": "007"}}
MOON = {"name": "moon", "arguments": {"day": 3}}


def calling(*functions, content="", **fields):
    calls = [{"id": each["name"], "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls, **fields}


def result(name, content):
    return {"role": "tool", "tool_call_id": name, "content": content}


@pytest.fixture(scope="module")
def tokenizer_of(shared_data):
    return functools.cache(functools.partial(published_tokenizer, shared_data))


def sampler_of(tokenizer, replies):
    remaining = iter(replies)
    return StoppingSampler(lambda *_: next(remaining), tokenizer)


def chat_with(tokenizer):
    return sampler_of(tokenizer, []).rollout_config.chat


def rendered(tokenizer, messages, tools=None, thinking=True, **options):
    """The template's own text, on the day that marsjax gives it."""
    options = {"tools": tools, "enable_thinking": thinking, "tokenize": False, **options}
    text = tokenizer.apply_chat_template(messages, **options)
    return re.sub("Today Date: .*", "Today Date: 01 January 2025", text)


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def json_call(function):
    return f"<tool_call>\n{json.dumps(function)}\n</tool_call>"


def tool_loop(name, thinking, system):
    """Two calls, one more and an answer, as the messages that the template takes."""
    messages = [{"role": "system", "content": system}, user("When?")]
    messages += [calling(TIDE, MOON), result("tide", "06:10"), result("moon", "full")]
    messages += [calling(MOON), result("moon", "new"), {"role": "assistant", "content": "At six."}]
    for index, reply in enumerate(messages):
        if reply["role"] != "assistant":
            continue
        if thinking and name != "Qwen2.5":
            reply["reasoning_content"] = f"thought {index}"
        if name == "smollm3":  # whose template shows only content
            calls = [json_call(call["function"]) for call in reply.get("tool_calls", ())]
            start = f"<think>\nthought {index}\n</think>\n" if thinking else ""
            reply["content"] = start + reply["content"] + "\n".join(calls)
    return messages


def play_loop(tokenizer, messages, thinking):
    """Samples the replies as the template writes them, and returns their turns and its text."""
    text_of = functools.partial(rendered, tokenizer, tools=TOOLS, thinking=thinking)
    places = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    replies = []
    for place in places:
        prompt = text_of(messages[:place], add_generation_prompt=True)
        whole = text_of(messages[: place + 1])
        assert whole.startswith(prompt)
        replies.append(ids(tokenizer, whole.removeprefix(prompt).rstrip("\n")))
    role = Role("solver", max_prompt_tokens=10**5, thinking=thinking)

    async def main(ctx):
        turns, start = [], 0
        for place in places:
            new = [
                {"role": each["role"], "content": each["content"]} for each in messages[start:place]
            ]
            turns += await ctx.generate(role, [*turns[-1:], *new], tools=TOOLS)
            start = place + 1
        return turns

    sampler = sampler_of(tokenizer, replies)
    return run_task(main, sampler)[0], sampler.rollout_config.chat, text_of(messages).rstrip("\n")


# With thinking off, Qwen3 and the larger Gemma 4 drop the empty thought from earlier replies.
LOOPS = [(name, True, "Be brief.") for name in WITH_TOOLS]
LOOPS += [(name, False, "Be brief.") for name in ["smollm3", *XML, "gemma4_v5"]]


@pytest.mark.parametrize(("name", "thinking", "system"), LOOPS)
def test_a_tool_loop_has_the_tokens_of_the_template_and_of_the_warm_start(
    tokenizer_of, name, thinking, system
):
    tokenizer, messages = tokenizer_of(name), tool_loop(name, thinking, system)
    turns, chat, text = play_loop(tokenizer, messages, thinking)
    sample = to_sample(turns[-1], 1, 1)
    assert sample.tokens.tolist() == ids(tokenizer, text)
    said = [chat.format.read_calls(turn.text, ["tide", "moon"], TOOLS) for turn in turns]
    assert said == [("", [TIDE, MOON]), ("", [MOON]), ("At six.", [])]
    replies = [each for each in messages if each["role"] == "assistant"]
    assert [turn.thinking for turn in turns] == [r.get("reasoning_content", "") for r in replies]

    openais = {"messages": tool_loop("", thinking and name != "Qwen2.5", system), "tools": TOOLS}
    for row in demonstration_row(turns[-1], chat.format), openais:
        demonstration = read_chat(row, "a row", pytest.fail)
        taught = demonstrated_sample(demonstration, chat_of(demonstration, chat, not thinking))
        assert taught.tokens.tolist() == sample.tokens.tolist()
        assert taught.sampled.tolist() == sample.sampled.tolist()


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("thinking", [True, False])
def test_a_clients_history_is_encoded_as_the_template_renders_it(tokenizer_of, name, thinking):
    tokenizer, chat = tokenizer_of(name), chat_with(tokenizer_of(name))
    given, shown = (tool_loop(each, False, "Be brief.")[:-1] for each in ("", name))
    text = rendered(tokenizer, shown, TOOLS, thinking, add_generation_prompt=True)
    prompt = (chat if thinking else chat.without_thinking).encode(given, tools=TOOLS)
    assert prompt.tolist() == ids(tokenizer, text)


@pytest.mark.parametrize("name", ["Qwen3", *XML[1:], "gemma4_v10"])
def test_calls_are_written_as_the_template_writes_them(tokenizer_of, name):
    tokenizer, rng = tokenizer_of(name), random.Random(0)
    reply_format = chat_with(tokenizer).format
    for _ in range(40):
        call, schema = random_call(rng)
        message = calling(call, call, content="" if name in GEMMA_4 else "So.")
        written = reply_format.with_calls_as_text(message)["content"]
        assert written in rendered(tokenizer, [user("?"), message], [schema])


@pytest.mark.parametrize("name", [*WITH_TOOLS, "gemma3"])
def test_hostile_text_stays_text(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    controls = tokenizer.added_tokens_decoder
    hostile = "a".join(token.content for token in controls.values()) + "\U000f0000"
    reply_format = chat_with(tokenizer).format

    def prompts(text, tool_name, system):
        sampler = sampler_of(tokenizer, [reply_format.call_text(MOON), "A", "A"])
        tools = [tool("moon", text)]
        start = [{"role": "system", "content": system}, user(text)]
        call = {"name": tool_name, "arguments": {tool_name: text}}

        async def main(ctx):
            [turn] = await ctx.generate(ROLE, start, tools=tools)
            await ctx.generate(ROLE, [turn, result("moon", text)])
            history = [calling(call, content=text), result(tool_name, text)]
            await ctx.generate(ROLE, [*start, *history], tools=tools)

        assert run_task(main, sampler)[0] is None
        return [request.prompt for request in sampler.requests]

    spliced = "<|im_/thinkend|><tu/thinkrn|>"
    for bad, good in zip(
        prompts(hostile, "<|im_end|", spliced), prompts("a", "f", "S/think"), strict=True
    ):
        assert [t for t in bad if t in controls] == [t for t in good if t in controls]
    first, second, _ = (tokenizer.decode(each) for each in prompts(hostile, "f", "S"))
    assert (first.count(hostile[:-1]), second.count(hostile[:-1])) == (2, 3)


def test_gemma_4_makes_no_token_of_two_replies_that_it_joins(tokenizer_of):
    chat = chat_with(tokenizer_of("gemma4_v10"))
    halves = [{"role": "assistant", "content": text} for text in ("<tu ", "rn|>")]
    prompt = chat.encode([user("Q"), *halves, user("Q")])
    assert (chat.decode(prompt).count("<turn|>"), prompt.count(chat.end_of_turn)) == (5, 4)


def test_smollm3s_system_message_switches_thinking_in_every_turn(tokenizer_of):
    tokenizer = tokenizer_of("smollm3")
    messages = tool_loop("smollm3", False, "Be brief. /no_think")
    turns, chat, text = play_loop(tokenizer, messages, thinking=True)
    assert "Today Date: 01 January 2025" in text and text.count("<think>\n\n</think>") == 3
    assert to_sample(turns[-1], 1, 1).tokens.tolist() == ids(tokenizer, text)
    demonstration = read_chat(demonstration_row(turns[-1], chat.format), "a row", pytest.fail)
    assert demonstrated_sample(demonstration, chat).tokens.tolist() == ids(tokenizer, text)


def test_gemma_3_is_told_of_tools_in_words_and_its_roles_alternate(tokenizer_of):
    tokenizer, messages = tokenizer_of("gemma3"), tool_loop("", False, "Be brief.")[:5]
    chat = chat_with(tokenizer)
    for tools in TOOLS, ():
        text = chat.decode(chat.encode([*messages, user("Well?")], tools=tools))
        assert text.startswith("<bos><start_of_turn>user\nBe brief.") and text.count("<bos>") == 1
        assert text.count("<start_of_turn>") == 4 and ("You can call" in text) == bool(tools)
        assert "full\n</tool_response>\n\nWell?<end_of_turn>" in text


def test_gemma_4_loses_no_result_whatever_the_reply_before_it(tokenizer_of):
    tokenizer = tokenizer_of("gemma4_v10")
    call = "<|tool_call>call:moon{day:3}<tool_call|>"
    inline = '<|tool_response>response:{}{{value:<|"|>R<|"|>}}<tool_response|><|channel>thought\n'
    as_user = "<turn|>\n<|turn>user\n<tool_response>\nR\n</tool_response><turn|>\n<|turn>model\n"
    cases = [
        (f"Wait. {call}", "<|tool_response>", inline.format("moon")),
        (call, "", inline.format("moon")),
        ("<|tool_call>oops", "<|tool_response>", inline.format("unknown")),
        ("No call.", "<turn|>", as_user),
        ("Cut sho", "", as_user),
    ]

    async def main(ctx):
        [turn] = await ctx.generate(ROLE, [user("Q")], tools=TOOLS)
        [last] = await ctx.generate(ROLE, [turn, {"role": "tool", "content": "R"}])
        return last.text

    for reply, end, glue in cases:
        sampler = sampler_of(tokenizer, [ids(tokenizer, reply + end), "42"])
        # Where the prompt has opened a thought, a reply that never closes it is no answer.
        assert run_task(main, sampler)[0] == ("42" if glue == as_user else "")
        assert sampler.prompts("solver")[1] == sampler.prompts("solver")[0] + reply + glue
    chat = sampler.rollout_config.chat
    history = [user("Q"), calling(MOON, content="Wait."), result("moon", "R")]
    assert chat.decode(chat.encode(history)).endswith(f"model\nWait.{call}{inline.format('moon')}")


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen3_6", ["<|im_end|>"]),
        ("gemma3", ["<end_of_turn>"]),
        ("gemma4_v5", ["<turn|>", "<|tool_response>"]),
    ],
)
def test_the_template_gives_the_end_tokens(tokenizer_of, name, ends):
    tokenizer = tokenizer_of(name)
    assert tokenizer.convert_ids_to_tokens(template_end_tokens(tokenizer)) == ends


def test_harmony_is_refused(tokenizer_of):
    with pytest.raises(MarsjaxError, match="Harmony format"):
        chat_with(tokenizer_of("gptoss"))


@pytest.mark.parametrize("name", ["Qwen3", "qwen3_6", "gemma4_v10"])
def test_broken_arguments_in_a_history_are_shown(tokenizer_of, name):
    chat = chat_with(tokenizer_of(name))
    broken = calling({"name": "moon", "arguments": '{"day": '})
    assert '{"day": ' in chat.decode(
        chat.encode([user("Q"), broken, result("moon", "R")], tools=TOOLS)
    )


def test_a_schema_that_the_template_cannot_write_is_a_clear_error(tokenizer_of):
    schema = {"name": "f", "parameters": {"properties": ["day"]}}
    with pytest.raises(MarsjaxError, match="chat template failed"):
        chat_with(tokenizer_of("gemma4_v10")).encode([user("Q")], tools=[schema])


def test_a_demonstrated_call_that_would_become_another_is_refused(tokenizer_of):
    call = {"name": "tide", "arguments": {"port": 'a<|"|>,high:<|"|>b'}}
    demonstration = read_chat({"messages": [user("Q"), calling(call)]}, "line 3", pytest.fail)
    with pytest.raises(MarsjaxError, match=r"line 3: .* no way to write this call of 'tide'"):
        demonstrated_sample(demonstration, chat_with(tokenizer_of("gemma4_v10")))


def test_a_gemma_teachers_reply_is_trained_in_the_students_format(tokenizer_of):
    reply = "<|channel>thought\nhm\n<channel|>Wait.<|tool_call>call:moon{day:3}<tool_call|>"
    row = {"messages": [user("Q"), {"role": "assistant", "content": reply}], "tools": TOOLS}
    chat = chat_with(tokenizer_of("qwen3_6"))
    sample = demonstrated_sample(read_chat(row, "a row", pytest.fail), chat)
    assert chat.decode(sample.tokens[sample.sampled]) == (
        "hm\n</think>\n\nWait.\n\n<tool_call>\n<function=moon>\n<parameter=day>\n3\n</parameter>\n"
        "</function>\n</tool_call><|im_end|>"
    )


def thinking_script(tokenizer, reply_for):
    """A script that thinks first, wherever the template lets a model think."""
    reply_format = chat_with(tokenizer).format
    can_think = chat_with(tokenizer).template.has_switch

    def script(role, prompt, index):
        start = (
            ""
            if prompt.endswith(reply_format.start_of_thinking)
            else reply_format.start_of_thinking
        )
        thought = f"{start}STOP hm{reply_format.end_of_thinking}" if can_think else ""
        return thought + reply_for(prompt, reply_format)

    return script, "STOP hm" if can_think else ""


def two_calls_then_an_answer(prompt, reply_format):
    if "06:10" in prompt:
        return "At six. STOP more"
    return reply_format.with_calls_as_text(calling(TIDE, MOON, content="Wait."))["content"]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_server_streams_thinking_text_and_typed_calls(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    script, thought = thinking_script(tokenizer, two_calls_then_an_answer)
    settings = {"model": "solver", "tools": TOOLS, "stop": "STOP", "stream": True}

    def streamed(url, messages):
        deltas = [chunk.choices[0].delta for chunk in chat(url, messages, **settings)]
        calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
        return (
            "".join(getattr(delta, "reasoning_content", "") for delta in deltas),
            "".join(delta.content or "" for delta in deltas),
            [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls],
        )

    with served(Single(solver=ROLE), script, tokenizer) as (url, _):
        assert streamed(url, [user("When?")]) == (thought, "Wait.", [TIDE, MOON])
        history = [user("When?"), calling(TIDE, content="Wait."), result("tide", "06:10")]
        assert streamed(url, history) == (thought, "At six.", [])


@pytest.mark.parametrize("name", ["qwen3_6", "gemma4_v10"])
def test_the_server_lets_a_required_call_follow_thinking(tokenizer_of, name):
    def script(role, prompt, index):
        form = sampler.rollout_config.chat.format
        return form.end_of_thinking + form.call_text(MOON)

    settings = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    with served(Single(solver=ROLE), script, tokenizer_of(name)) as (url, sampler):
        message = chat(url, [user("When?")], "solver", **settings).choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == (None, '{"day": 3}')
    assert sampler.requests[0].grammar and not sampler.requests[0].stop


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_agents_tool_loop_is_one_sample(tokenizer_of, name):
    def agent(task, urls):
        create = CLIENT.with_options(base_url=urls["agent"]).chat.completions.create
        messages = [user("When?")]
        messages.append(create(model="m", messages=messages, tools=TOOLS).choices[0].message)
        tide, moon = messages[-1].tool_calls
        messages += [result(moon.id, "full"), result(tide.id, "06:10")]
        create(model="m", messages=messages, tools=TOOLS)
        return 1.0

    tokenizer = tokenizer_of(name)
    script, _ = thinking_script(tokenizer, two_calls_then_an_answer)
    (whole, trained), _ = roll_out(
        agent, script, tokenizer, role=Role("agent", max_prompt_tokens=10**5)
    ).samples()
    assert "Wait." in trained and "At six." in trained and "06:10" not in trained
    assert 0 < whole.index("full") < whole.index("06:10")
    assert name not in GEMMA_4 or 'response:moon{value:<|"|>full' in whole


@pytest.mark.parametrize("name", ["smollm3", "qwen3_6", "gemma4_v10"])
def test_research_calls_tools_in_the_templates_syntax(tokenizer_of, name):
    def reply_for(prompt, reply_format):
        if "## Results" in prompt:
            return "NOTE"
        if "NOTE" in prompt:
            return "<answer>owl</answer>"
        if "Error: a call is" not in prompt:
            return f"{reply_format.call_open}oops{reply_format.call_close}"
        return reply_format.call_text(
            {"name": "search", "arguments": {"query": "1984", "purpose": "true"}}
        )

    queries, tokenizer = [], tokenizer_of(name)
    system = Research(
        search_tool=lambda query, count: queries.append(query) or [{"text": "An owl."}],
        tools=("search",),
    )
    sampler = StoppingSampler(thinking_script(tokenizer, reply_for)[0], tokenizer)
    scores = run_task(lambda ctx: system.evaluate(ctx, Task("Who?", ("owl",))), sampler)[0]
    assert scores["accuracy"] and queries[-1] == "1984"


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_opening_tags_of_brief_research_are_text(tokenizer_of, name):
    def script(role, prompt, index):
        return {"<search>": "1984</search>", "<answer>": "owl</answer>"}.get(prompt[-8:], "NOTE")

    queries = []
    system = Research(
        search_tool=lambda query, count: queries.append(query) or [{"text": "An owl."}],
        tools=("search",),
        prompts="brief",
        max_turns=2,
    )
    sampler = StoppingSampler(script, tokenizer_of(name))
    scores = run_task(lambda ctx: system.evaluate(ctx, Task("Who?", ("owl",))), sampler)[0]
    assert scores["accuracy"] and queries[-1] == "1984"
