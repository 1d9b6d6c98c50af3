"""`marsjax ask`: one question, with each role's turn shown as it ends."""

import contextlib

from marsjax.commands.config import AskConfig
from marsjax.commands.load import open_engine, rollout_config
from marsjax.commands.parsing import ASK
from marsjax.core.agents.context import Context
from marsjax.core.agents.system import System, answer_of_system, require_answer
from marsjax.core.rollout.driver import Driver
from marsjax.errors import CutOff, MarsjaxError, require
from marsjax.evaluation.transcripts import block, event_block

PARSER = ASK


def run(config: AskConfig) -> None:
    """Asks the question, and prints the turns and the answer."""
    question = config.asked.question.strip()
    require(question, "ask needs a question, after its flags")
    require_answer(config.system)
    with open_engine(config) as engine:
        if engine is None:
            return
        settings = rollout_config(config, engine)
        driver = Driver(engine.new_sampler(), settings, deterministic=False)
        with contextlib.closing(driver):
            driver.admit(0, lambda ctx: _answer_or_reason(config.system, ctx, question))
            _show_until_answered(driver, config.asked.show_thinking)


async def _answer_or_reason(system: System, ctx: Context, question: str) -> str:
    try:
        return await answer_of_system(system, ctx, question)
    except CutOff as error:
        return f"(none: {error})"


def _show_until_answered(driver: Driver, show_thinking: bool) -> None:
    """Prints the one open task's turns as they end, and then its answer and its sources."""
    sources = []
    while True:
        output = driver.step()
        for _, event in output.events:
            if shown := event_block(event, show_thinking):
                print(shown, end="\n\n", flush=True)
            if event["kind"] == "source":
                sources.append(" ".join(f"{event['title']} {event['source']}".split()))
        if output.results:
            break
    [answer] = output.results.values()
    if isinstance(answer, Exception):
        raise MarsjaxError(f"no answer: {answer}")
    print(block("answer", answer or "(none)"), end="\n\n", flush=True)
    if distinct_sources := [source for source in dict.fromkeys(sources) if source]:
        print(block("sources", "\n".join(distinct_sources)), end="\n\n", flush=True)
