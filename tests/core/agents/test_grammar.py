"""Whatever a grammar allows fits its schema, and it allows what each template writes."""

import dataclasses
import datetime
import enum
import functools
import json
import pathlib
import time
from typing import Any, Literal

import jsonschema
import pydantic
import pytest

from marsjax import AllowedCalls, Role
from marsjax.core.agents.samples import to_sample
from marsjax.core.learner.config import LearnerConfig
from marsjax.core.learner.learner import token_weights
from marsjax.core.learner.packing import pack, with_masks
from marsjax.core.masks import FORCED, FREE, mask_of
from marsjax.core.matcher import GrammarCompiler
from marsjax.errors import BadSchema
from marsjax.models.source import open_model
from marsjax.testing import CHATML, ScriptedSampler, byte_tokenizer, run_task
from tests.support.models import tiny
from tests.support.scripted import user
from tests.support.structured import WanderingSampler, accepts
from tests.support.tokenizers import published_tokenizer

ROLE = Role("solver", max_prompt_tokens=10**5, max_tokens=600)
THINKING = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
SYNTAXES = ["Qwen3", "qwen3_5_think", "qwen3_5_nothink", "gemma3", "gemma4_v10"]


class Mood(enum.Enum):
    CALM = "calm"
    ROUGH = 'very "rough"'


class Stop(pydantic.BaseModel, extra="forbid"):
    port: str = pydantic.Field(pattern="^[A-Z]{2}/[0-9]$")
    later: "Stop | None" = None


class Sail(pydantic.BaseModel, extra="forbid"):
    by: Literal["sail"]


class Row(pydantic.BaseModel, extra="forbid"):
    by: Literal["oar"]
    oars: tuple[int, str]


class Trip(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(min_length=2, max_length=9)
    days: int = pydantic.Field(ge=1, le=30)
    cost: float
    note: str | None = None
    high: bool
    mood: Mood
    kind: Literal[1, "sail", None] = None
    stops: list[Stop] = pydantic.Field(min_length=1, max_length=3)
    marks: dict[str, bool] = {}
    day: datetime.date | None = None
    boat: Sail | Row = pydantic.Field(None, discriminator="by")
    other: Any = None


TRIP = {
    "name": 'a <b> "c"',
    "days": 30,
    "cost": 1.5,
    "note": "two\nlines",
    "high": True,
    "mood": Mood.ROUGH.value,
    "kind": None,
    "stops": [{"port": "AB/1", "later": {"port": "CD/2"}}],
    "marks": {"a b": True, "c": False},
    "day": "2024-02-29",
    "boat": {"by": "oar", "oars": [2, "ash"]},
    "other": {"a": [1, "b", None]},
}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


TOOLS = [tool("plan", Trip.model_json_schema(), strict=True), tool("now", {}, strict=True)]


@pytest.fixture(scope="module")
def tokenizer_of(shared_data):
    return functools.cache(functools.partial(published_tokenizer, shared_data))


def generate(sampler, role=ROLE, **options):
    turns, _, _ = run_task(lambda ctx: ctx.generate(role, [user("Go")], **options), sampler)
    return turns


def allows(text, tokenizer=None, role=ROLE, **options):
    [turn] = generate(ScriptedSampler(lambda *_: text, tokenizer), role, **options)
    return accepts(turn.request.grammar, turn.tokens)


def whole(turns):
    finished = [turn for turn in turns if not turn.truncated]
    assert len(finished) >= len(turns) / 4
    return finished


@pytest.mark.parametrize("think_tokens", [True, False])
@pytest.mark.parametrize("template", [CHATML, THINKING])
def test_any_reply_fits_its_schema_or_is_cut_off(template, think_tokens):
    sampler = WanderingSampler(byte_tokenizer(template, think_tokens))
    turns = whole(generate(sampler, n=32, schema=Trip))
    for turn in turns:
        Trip.model_validate_json(turn.text)
    assert any(turn.thinking for turn in turns) == (think_tokens or template == THINKING)


@pytest.mark.parametrize("name", SYNTAXES)
def test_any_required_call_fits_its_tool_or_is_cut_off(name, tokenizer_of):
    sampler, role = WanderingSampler(tokenizer_of(name)), dataclasses.replace(ROLE, thinking=False)
    reply_format, called = sampler.rollout_config.chat.format, set()
    for turn in whole(generate(sampler, role, n=24, calls=AllowedCalls(TOOLS, required=True))):
        rest, calls = reply_format.read_calls(turn.text, ["plan", "now"], TOOLS)
        assert calls and not rest
        for call in calls:
            called.add(call["name"])
            if call["name"] == "plan":
                jsonschema.validate(call["arguments"], Trip.model_json_schema())
            else:
                assert call["arguments"] == {}
    assert called == {"plan", "now"}


@pytest.mark.parametrize("name", SYNTAXES)
def test_the_calls_that_a_template_writes_are_allowed(name, tokenizer_of):
    tokenizer, role = tokenizer_of(name), dataclasses.replace(ROLE, thinking=False)
    reply_format = ScriptedSampler(str, tokenizer).rollout_config.chat.format

    def is_allowed(*calls, content="", schema=None, **rules):
        functions = [{"function": {"name": name, "arguments": given}} for name, given in calls]
        text = reply_format.with_calls_as_text({"content": content, "tool_calls": functions})
        rules = AllowedCalls(TOOLS, **rules)
        return allows(text["content"], tokenizer, role, calls=rules, schema=schema)

    plan, now = ("plan", TRIP), ("now", {})
    assert is_allowed(plan, now, required=True)
    assert is_allowed(plan, content="I will plan.") and is_allowed(content="No need <at> all.")
    assert is_allowed(now, schema=Stop) and is_allowed(content='{"port": "AB/1"}', schema=Stop)
    assert not is_allowed(content="No need.", schema=Stop)
    assert not is_allowed(content="No need.", required=True)
    assert not is_allowed(plan, now, parallel=False)
    assert not is_allowed(("other", {}), content="I will.")
    assert not is_allowed(("now", {"zone": 1}))
    for wrong in ({"days": 31}, {"name": "a"}, {"mood": "wild"}, {"stops": [{"port": "AB1"}]}):
        assert not is_allowed(("plan", TRIP | wrong)), wrong


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_tool_of_any_object_takes_any_arguments(name, tokenizer_of):
    tokenizer, role = tokenizer_of(name), dataclasses.replace(ROLE, thinking=False)
    reply_format = ScriptedSampler(str, tokenizer).rollout_config.chat.format
    text = reply_format.call_text({"name": "f", "arguments": {"a": "b", "c": [1]}})
    assert allows(text, tokenizer, role, calls=AllowedCalls([tool("f", {"type": "object"})]))


@pytest.mark.parametrize("name", SYNTAXES)
def test_only_a_strict_tool_must_be_enforceable(name, tokenizer_of):
    tokenizer, role = tokenizer_of(name), dataclasses.replace(ROLE, thinking=False)
    schema = {"type": "object", "properties": {"x": {"type": "array", "contains": {}}}}
    sampler = WanderingSampler(tokenizer)
    with pytest.raises(BadSchema, match=r"in the tool f, .*contains") as caught:
        generate(sampler, calls=AllowedCalls([*TOOLS, tool("f", schema, strict=True)]))
    assert caught.value.tool == "f"
    whole(generate(sampler, role, n=8, calls=AllowedCalls([tool("f", schema)], required=True)))


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"x": {"type": 5}}},
        {"properties": {"x": []}},
        {"properties": 3},
        {"properties": {"x": {"$ref": "#/$defs/none"}}},
        {"properties": {"x": {"type": "string", "pattern": "a)/\nstart: /(b"}}},
        {"properties": {"x": {"type": "string", "maxLength": "3})/"}}},
        {"properties": {"x": {"enum": []}}, "required": ["x"]},
        {"type": "array"},
    ],
)
def test_parameters_that_are_no_schema_are_refused(name, parameters, tokenizer_of):
    with pytest.raises(BadSchema, match="in the tool f"):
        calls = AllowedCalls([tool("f", parameters, strict=True)])
        generate(ScriptedSampler(lambda *_: "", tokenizer_of(name)), calls=calls)


def test_thinking_is_free_and_may_be_skipped():
    assert allows('<think>{ <|im_start|> <think> ]</think>\n\n"a"', schema={"type": "string"})
    assert allows('"a"', schema={"type": "string"})
    assert not allows('<think></think><think></think>"a"', schema={"type": "string"})
    without = dataclasses.replace(ROLE, thinking=False)
    assert not allows('<think></think>"a"', role=without, schema={"type": "string"})


@pytest.mark.parametrize("text", ["<think>Hmm", "1e999"])
def test_a_reply_that_its_grammar_allows_and_that_cannot_be_read_is_cut_off(text):
    [turn] = generate(ScriptedSampler(lambda *_: text), schema={"type": "number"})
    assert turn.truncated


def test_stop_strings_cannot_end_a_structured_reply():
    role, sampler = dataclasses.replace(ROLE, stop=("}",)), ScriptedSampler(lambda *_: "{}")
    assert generate(sampler, role, schema={})[0].request.stop == ()
    assert generate(sampler, role, calls=AllowedCalls(TOOLS))[0].request.stop == ("}",)


def test_a_schema_cannot_loosen_its_own_enforcement():
    schema = {"type": "array", "contains": {}, "x-guidance": {"lenient": True}}
    with pytest.raises(BadSchema, match=r"^the schema cannot be enforced: Unimplemented keys"):
        generate(ScriptedSampler(str), schema=schema)


def chain_of(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_the_longest_chain_of_references_compiles():
    assert allows("[[]]", schema=chain_of(298))


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"enum": ["x" * 2**18]}, "at most 262,144 characters"),
        (functools.reduce(lambda inner, _: {"items": inner}, range(5000), {}), "nested at most"),
        ({"properties": {str(n): {} for n in range(9000)}}, "at most 2,500 objects"),
        ({"pattern": "a?" * 50_000}, "at most 1,000 characters"),
        (chain_of(1200), "may hold a [$]ref"),
        ({"const": {1, 2}}, "must be JSON data"),
        ({"$ref": "file:///schema.json"}, "cannot be enforced"),
    ],
)
def test_a_schema_past_the_limits_is_refused_quickly(schema, problem):
    started = time.process_time()
    with pytest.raises(BadSchema, match=problem):
        generate(ScriptedSampler(str), schema=schema)
    assert time.process_time() - started < 5


def test_a_tokenizer_that_cannot_write_json_says_so():
    with pytest.raises(BadSchema, match="tokenizer cannot write a structured reply"):
        GrammarCompiler(tiny().tokenizer, tiny().end_tokens)


def test_forced_tokens_have_no_weight_and_no_share_of_the_mean():
    [turn] = generate(ScriptedSampler(lambda *_: json.dumps("xy")), schema={"type": "string"})
    some = mask_of(bytes([0b110] * 33))
    turn.reply.masks = [FORCED, some, FREE, some, FORCED]
    samples = [to_sample(turn, 1, 1)]
    [packed] = pack(samples, token_weights(samples, LearnerConfig()), [64], rows=1)
    batch = with_masks(packed, 264)
    assert batch.targets.weight[0, :6].tolist() == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3, 0, 0])
    assert batch.masks.table[0, batch.masks.index[0, 1:4], 0].tolist() == [0b110, 0xFF, 0b110]


class Day(pydantic.BaseModel):
    day: datetime.date
    share: float = pydantic.Field(0, lt=1)


@pytest.mark.parametrize(
    "fields",
    [
        '"day": "2023-02-29"',
        '"day": "0000-01-01"',
        '"day": "2023-02-28", "share": 0.99999999999999999999',
        '"day": "2023-02-28", "d\\u0061y": 1',
    ],
)
def test_a_reply_that_its_model_would_refuse_is_cut_off(fields):
    sampler = ScriptedSampler(
        lambda _, __, index: ['{"day": "2024-02-29"}', f"{{{fields}}}"][index]
    )
    assert [turn.truncated for turn in generate(sampler, n=2, schema=Day)] == [False, True]


@pytest.mark.parametrize("required", [True, False])
@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "number"}, "1e99", "1e999"),
        ({"type": "array"}, '["<b>"]', '["</parameter><parameter=y>"]'),
        ({"type": ["string", "array"], "items": {"type": "string"}}, '["1"]', "[1]"),
        ({"type": "string"}, "a", "a\n<parameter=x>"),
    ],
)
def test_a_bare_argument_that_reads_as_another_value_is_cut_off(
    schema, right, wrong, required, tokenizer_of
):
    call = "<tool_call>\n<function=f>\n<parameter=x>\n{}\n</parameter>\n</function>\n</tool_call>"
    texts = call.format(right), call.format(wrong)
    sampler = ScriptedSampler(lambda _, __, index: texts[index], tokenizer_of("qwen3_5_nothink"))
    calls = AllowedCalls([tool("f", {"properties": {"x": schema}})], required=required)
    turns = generate(sampler, dataclasses.replace(ROLE, thinking=False), n=2, calls=calls)
    assert [turn.truncated for turn in turns] == [False, True]


@pytest.mark.parametrize("text", ["<think>", "a <|im_end|>"])
def test_a_constant_that_holds_a_control_token_is_refused(text):
    with pytest.raises(BadSchema, match="has one of the model's control tokens"):
        generate(ScriptedSampler(str), schema={"enum": ["a", text]})


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_model_that_refers_to_itself_can_be_a_tools_parameters(name, tokenizer_of):
    sampler, role = WanderingSampler(tokenizer_of(name)), dataclasses.replace(ROLE, thinking=False)
    tools = [tool("f", Stop.model_json_schema(), strict=True)]
    for turn in whole(generate(sampler, role, n=8, calls=AllowedCalls(tools, required=True))):
        for call in sampler.rollout_config.chat.format.read_calls(turn.text, ["f"], tools)[1]:
            Stop.model_validate(call["arguments"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_nothink", "gemma4_v10"])
def test_long_bare_strings_stay_within_llguidances_limits(name, tokenizer_of, smollm):
    tokenizer, of_bytes = open_model(smollm).tokenizer, tokenizer_of(name)
    tokenizer.chat_template = of_bytes.chat_template
    tokenizer.add_tokens(list(of_bytes.added_tokens_decoder.values()))
    reply_format = ScriptedSampler(str, tokenizer).rollout_config.chat.format
    text = reply_format.call_text({"name": "f", "arguments": {"x": "a < b, or\nnot " * 15}})
    role = dataclasses.replace(ROLE, thinking=False)
    for most in (255, 2000):
        parameters = {"properties": {"x": {"type": "string", "minLength": 3, "maxLength": most}}}
        assert allows(
            text, tokenizer, role, calls=AllowedCalls([tool("f", parameters, strict=True)])
        )


def test_a_set_is_checked_afterwards_and_an_unknown_format_is_any_string():
    class Files(pydantic.BaseModel):
        format: set[pathlib.Path]

    texts = '{"format": ["a", "b"]}', '{"format": ["a", "a"]}'
    turns = generate(ScriptedSampler(lambda _, __, index: texts[index]), n=2, schema=Files)
    assert [turn.truncated for turn in turns] == [False, True]
    assert accepts(turns[0].request.grammar, turns[0].tokens)
