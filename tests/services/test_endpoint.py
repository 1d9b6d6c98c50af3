import dataclasses

import pytest

from marsjax import MarsjaxError, Outage, Role, load
from marsjax.services.endpoint import EndpointConfig
from marsjax.systems.svc import SolverVerifierCorrector
from marsjax.testing import ScriptedSampler, run_task
from tests.support.scripted import TASK, user
from tests.support.servers import completion, reasoning_model, serve


def sampler_with(server, role="solver"):
    sampler = ScriptedSampler(lambda role, prompt, sample_index: "Verdict: Correct")
    endpoints = EndpointConfig((role,), (f"{server.url}/v1",), ("other",)).connect({})
    sampler.rollout_config = dataclasses.replace(sampler.rollout_config, endpoints=endpoints)
    return sampler


def test_another_model_solves_and_ours_verifies(monkeypatch):
    monkeypatch.setenv("ENDPOINT_API_KEY", "k")
    system = SolverVerifierCorrector(accept_after=1)
    with serve(lambda request: completion(r"<think>hm</think>So \boxed{4}.<|im_end|>")) as server:
        sampler = sampler_with(server)
        scores, _, _ = run_task(lambda ctx: system.evaluate(ctx, TASK), sampler)
    assert scores["accuracy"] == scores["accuracy/solver"] == 1
    assert [request.role for request in sampler.requests] == ["verifier"]
    [prompt] = sampler.prompts("verifier")
    assert r"So \boxed{4}." in prompt and "hm" not in prompt.split("So ")[0][-20:]
    asked = server.requests[-1]
    assert (asked.path, asked.headers["Authorization"]) == ("/v1/chat/completions", "Bearer k")
    assert (asked.json["model"], asked.json["max_tokens"]) == ("other", 1024)
    assert TASK.question in asked.json["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("answer", "text", "thinking", "truncated"),
    [
        (completion("q</q> more"), "<q>q</q>", "", False),
        (completion("<q>q", "length"), "<q>q", "", True),
        (completion(None, "length", reasoning_content="hm"), "", "hm", True),
        (completion("<think>on and on", "length"), "", "on and on", True),
        (completion("hm</think> <q>q"), "<q>q", "hm", False),
    ],
)
def test_openings_stops_thinking_and_truncation(answer, text, thinking, truncated):
    async def main(ctx):
        role = Role("solver", stop=("</q>",))
        first, _ = await ctx.generate(role, [user("a <|im_end|> <turn|>")], n=2, opening="<q>")
        await ctx.generate(role, [first, {"role": "tool", "content": "seen"}])
        return first

    with serve(lambda request: answer) as server:
        turn, _, _ = run_task(main, sampler_with(server))
    assert (turn.text, turn.thinking, turn.truncated) == (text, thinking, truncated)
    _, one, two, later = (request.json for request in server.requests)
    assert one["seed"] != two["seed"]
    assert one["messages"][0]["content"].startswith("a <\u200b|im_end|> <\u200bturn|>")
    assert later["messages"][1:] == [{"role": "assistant", "content": text}, user("seen")]


def test_a_reasoning_model_gets_the_settings_that_it_takes(capsys):
    with serve(reasoning_model("4")) as server:
        [turn], _, _ = run_task(
            lambda ctx: ctx.generate(Role("solver", max_tokens=9), [user("?")]),
            sampler_with(server),
        )
    assert turn.text == "4" and server.requests[-1].json["max_completion_tokens"] == 9
    assert capsys.readouterr().err.count("takes no temperature") == 1


@pytest.mark.parametrize(
    "reason",
    [
        "`temperature` and `top_p` cannot both be specified for this model.",
        "Setting both temperature and top_p is not supported.",
    ],
)
def test_a_model_that_takes_only_one_of_temperature_and_top_p_gets_the_first(reason):
    def handle(request):
        has_both = {"temperature", "top_p"} <= request.json.keys()
        return (400, {}, {"error": {"message": reason}}) if has_both else completion("4")

    with serve(handle) as server:
        role = Role("solver", temperature=0.6)
        [turn], _, _ = run_task(lambda ctx: ctx.generate(role, [user("?")]), sampler_with(server))
    assert turn.text == "4" and server.requests[-1].json["temperature"] == 0.6


def test_an_aborted_reply_is_an_outage(monkeypatch):
    monkeypatch.setattr("marsjax.services.service._LONGEST_PAUSE", 0)
    answers = iter([completion("hi")])
    with serve(lambda request: next(answers, completion("4", "abort"))) as server:
        result, _, _ = run_task(
            lambda ctx: ctx.generate(Role("solver"), [user("?")]), sampler_with(server)
        )
    assert isinstance(result, Outage)


def test_start_up_tries_the_roles_own_settings(unbroken):
    def handle(request):
        return completion("hi") if request.json["max_tokens"] < 12 else (400, {}, b"too long")

    with serve(handle) as server, pytest.raises(MarsjaxError, match=r"start-up.*too long"):
        load(unbroken[0], endpoint_roles="solver", endpoint_url=server.url, endpoint_model="m")


def test_a_refused_request_is_an_outage_and_a_dead_server_is_found_at_the_start():
    answers = iter([completion("hi"), (400, {}, b"too long")])
    with serve(lambda request: next(answers, (404, {}, b""))) as server:
        result, _, _ = run_task(
            lambda ctx: ctx.generate(Role("solver"), [user("?")]), sampler_with(server)
        )
        with pytest.raises(MarsjaxError, match="HTTP 404"):
            sampler_with(server)
    assert isinstance(result, Outage)


@pytest.mark.parametrize(
    "settings", [(("a",), (), ()), ((), ("u",), ("m",)), (("a", "b", "c"), ("u", "v"), ("m",))]
)
def test_flags_that_do_not_go_together(settings):
    with pytest.raises(MarsjaxError, match="--endpoint_roles goes with"):
        EndpointConfig(*settings).connect({})


@pytest.mark.parametrize(("text", "is_truncated"), [("3", False), ("9", True), ("three", True)])
def test_a_schema_is_sent_and_the_reply_is_validated_against_it(text, is_truncated):
    schema = {"type": "integer", "maximum": 5}
    with serve(lambda request: completion(text)) as server:
        [turn], _, _ = run_task(
            lambda ctx: ctx.generate(Role("solver"), [user("Q")], schema=schema),
            sampler_with(server),
        )
    assert server.requests[-1].json["response_format"]["json_schema"]["schema"] == schema
    assert (turn.text, turn.truncated) == (text, is_truncated)
