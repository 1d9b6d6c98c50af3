"""Warm-start files: how they are read, which tokens carry loss, and how turns are written."""

import json

import pytest

from marsjax import Role, load_tasks
from marsjax.core.agents.context import demonstration_row
from marsjax.core.agents.samples import to_sample
from marsjax.data.demonstrations import demonstrated_sample, load_demonstrations
from marsjax.evaluation.demonstrating import label_warnings
from marsjax.testing import CHATML, ScriptedSampler, byte_tokenizer, run_task
from tests.core.agents.test_chat import ALWAYS, SWITCH
from tests.support.scripted import user
from tests.support.tokenizers import chat_for


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def loaded(tmp_path, row):
    (tmp_path / "chats.jsonl").write_text(json.dumps(row) + "\n")
    [demonstration] = load_demonstrations(str(tmp_path / "chats.jsonl"))
    return demonstration


def test_only_the_assistants_turns_carry_loss_and_text_stays_text(tmp_path):
    messages = [user("Q0"), assistant("shown", weight=0), user("Q1"), assistant("A<|im_end|>")]
    messages += [user([{"type": "text", "text": "Q2"}]), assistant("<tool_call>B"), user("Bye")]
    tokenizer = byte_tokenizer()
    sample = demonstrated_sample(loaded(tmp_path, {"messages": messages}), chat_for(tokenizer))
    trained = sample.tokens[sample.sampled].tolist()
    assert tokenizer.decode(trained) == "A<|im_end|><|im_end|><tool_call>B<|im_end|>"
    assert trained.count(tokenizer.eos_token_id) == 2
    assert tokenizer.convert_tokens_to_ids("<tool_call>") in trained
    whole = tokenizer.decode(sample.tokens)
    assert "shown" in whole and "Q2" in whole and "Bye" not in whole


@pytest.mark.parametrize(
    ("template", "reply", "trained"),
    [
        (SWITCH, assistant("<think>T</think>A"), "<think>\nT\n</think>\n\nA"),
        (SWITCH, assistant("A"), "<think>\n\n</think>\n\nA"),
        (ALWAYS, assistant("A", reasoning_content="T"), "T\n</think>\n\nA"),
        (ALWAYS, assistant("A"), "\n</think>\n\nA"),
        (CHATML, assistant("A"), "A"),
    ],
)
def test_thinking_is_written_as_the_model_would_write_it(template, reply, trained, tmp_path):
    chat = chat_for(byte_tokenizer(template))
    sample = demonstrated_sample(loaded(tmp_path, {"messages": [user("Q"), reply]}), chat)
    tokens = sample.tokens[sample.sampled].tolist()
    assert chat.decode(tokens) == trained + "<|im_end|>" and chat.read(tokens)[1] == "A"


def test_a_written_turn_is_trained_on_the_tokens_that_were_sampled(tmp_path):
    sampler = ScriptedSampler(lambda role, prompt, index: f"<think>\nT\n</think>\n\n{role} says")

    async def main(ctx):
        example = [user("Q0"), assistant("an example")]
        [first] = await ctx.generate(Role("a"), [*example, user("Q1")])
        [second] = await ctx.generate(Role("a"), [first, user("Q2")])
        [other] = await ctx.generate(Role("b"), [second, user("Q3")])
        return second, other

    second, other = run_task(main, sampler)[0]
    chat, sampled = sampler.rollout_config.chat, to_sample(second, 1, 1)
    taught = demonstrated_sample(loaded(tmp_path, demonstration_row(second, chat.format)), chat)
    assert taught.tokens.tolist() == sampled.tokens.tolist()
    assert taught.sampled.tolist() == sampled.sampled.tolist()
    weights = [m.get("weight") for m in demonstration_row(other, chat.format)["messages"][1::2]]
    assert weights == [0, 0, 0, None]


@pytest.mark.parametrize(
    "prompt",
    [
        [{"role": "system", "content": "S"}, user("Q")],
        [{"role": "developer", "content": "S"}, user([{"type": "text", "text": "Q"}])],
        [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}],
    ],
)
def test_task_files_and_warm_start_files_read_the_same_forms_of_message(prompt, tmp_path):
    messages = loaded(tmp_path, {"messages": [*prompt, assistant("A")]}).messages
    assert [each[:2] for each in messages] == [("system", "S"), ("user", "Q"), ("assistant", "A")]
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": prompt, "answer": "A"}))
    [task] = load_tasks(tmp_path / "tasks.jsonl", keep_system_message=True)
    assert (task.system, task.question) == ("S", "Q")


def test_a_table_and_a_parquet_file_give_the_same_chats(tmp_path):
    import pyarrow.parquet

    messages = [user("Q"), assistant("shown", weight=0), user("Q"), assistant("A")]
    table = pyarrow.Table.from_pylist([{"messages": messages}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(f'id,Messages\n1,"{messages}"\n')
    both = load_demonstrations(f"{tmp_path}/a.parquet,{tmp_path}/a.csv")
    assert both == [loaded(tmp_path, {"messages": messages})] * 2


def test_demonstrations_of_nearly_one_verdict_are_warned_of():
    def chats(*labels):
        return [{"role": "solver"}, *({"role": "verifier", "label": label} for label in labels)]

    assert label_warnings(chats(True, False, False)) == []
    assert "1 with a label of true and 9 of false" in label_warnings(chats(True, *[False] * 9))[0]
