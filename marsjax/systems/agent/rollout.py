"""One rollout of an agent: its calls are answered until it has ended."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any

from marsjax.core.agents.context import Context
from marsjax.core.agents.turns import Role, Turn
from marsjax.core.records import Task
from marsjax.errors import MarsjaxError, Outage
from marsjax.server.answering import REFUSED_ERRORS, Earlier, answer, refusal_for
from marsjax.server.replies import Completion
from marsjax.server.requests import Refusal
from marsjax.server.sessions import Dropped, Hung, ModelCall, Session
from marsjax.server.workers.messages import Ended
from marsjax.server.workers.pool import AgentPool
from marsjax.systems.agent.conversations import Conversations

_SPARE_CALLS = 8  # an agent may try a few more times before it gives up


class AgentRollout:
    """Runs an agent once on a task, and keeps the turns that it was given."""

    def __init__(
        self,
        ctx: Context,
        index: int,
        roles: Mapping[str, Role],
        *,
        seconds: float,
        max_calls: int,
        join_calls: bool,
    ) -> None:
        """`index` is the rollout's position in the task's group, and is part of its seeds."""
        self.result: Any = None
        """What the agent returned."""
        self.outage = ""
        """The service's failure for which the rollout is left out, or "" if there was none."""
        self.error: BaseException | None = None
        """A report of the agent's error or crash, or a `Hung`. Its text says what the agent did."""
        self.last_reply = ""
        self._ctx = ctx
        self._index = index
        self._roles = roles
        self._seconds = seconds
        self._max_calls = max_calls
        self._calls = 0
        self._answering: dict[ModelCall, asyncio.Task[None]] = {}
        self._streamed: set[ModelCall] = set()
        self._conversations = {
            name: Conversations(join_calls, ctx.call_format(role).call_close)
            for name, role in roles.items()
        }

    def last_turns(self, role: str) -> list[Turn]:
        """Returns the last turn of each of a role's conversations."""
        return self._conversations[role].last_turns

    @property
    def has_called(self) -> bool:
        """Whether the agent has asked any role for a reply."""
        return self._calls > 0

    async def run(self, pool: AgentPool, task: Task) -> None:
        """Starts the agent, and answers its calls until it has ended."""
        session = Session(pool, list(self._roles), self._seconds)
        try:
            session.start(task, self._ctx.seed(f"agent {self._index}"))
            async with asyncio.TaskGroup() as tasks:
                ended = await self._serve(session, tasks)
                for call in list(self._answering):
                    self._give_up(call)
        except ExceptionGroup as errors:  # unwrapped, so that a user's mistake prints as one line
            raise errors.exceptions[0] from None
        finally:
            session.close()
        self.result, self.error = ended.result, ended.error
        if isinstance(self.error, MarsjaxError):
            raise self.error
        if ended.is_outage and not self.outage:
            self.outage = f"the agent {self.error}"
            self._ctx.record_outage(self.outage)

    async def _serve(self, session: Session, tasks: asyncio.TaskGroup) -> Ended:
        while True:
            await self._ctx.wait(session.arrival, session.is_agents_turn)
            for event in session.take_events():
                if isinstance(event, Ended):
                    return event
                if isinstance(event, Dropped):
                    self._give_up(event.call)
                    continue
                self._calls += 1
                if self._calls <= self._max_calls:
                    self._answering[event] = tasks.create_task(self._answer(event, self._calls))
                elif self._calls <= 2 * self._max_calls + _SPARE_CALLS:
                    message = f"this rollout has made its --max_calls={self._max_calls} calls"
                    event.send(Refusal(400, message, code="max_calls"))
                else:
                    return Ended(error=Hung(f"went on calling past --max_calls={self._max_calls}"))

    def _give_up(self, call: ModelCall) -> None:
        """Stops a reply. What has been streamed may have earned the reward, and so is kept."""
        task = self._answering.pop(call, None)
        if task and not (call in self._streamed and call.request.n == 1):
            task.cancel()

    async def _answer(self, call: ModelCall, number: int) -> None:
        ctx, request, role = self._ctx, call.request, self._roles[call.role]
        # An agent that asks for temperature 0, or for a seed, would make its whole group alike.
        for name in [*request.sampling, *(["seed"] if request.seed is not None else [])]:
            ctx.warn(f"the agent sets {name}, which is ignored: the flags say how roles sample")
        if request.thinking is False and role.thinking and ctx.chat().template.has_switch:
            ctx.warn(
                f"the agent turns the thinking of {role.name} off, as some frameworks do unless "
                "they are given a reasoning effort"
            )

        def send_progress(progress: Any) -> None:
            self._streamed.add(call)
            call.send(progress)

        def answer_after(earlier: Earlier | None) -> Awaitable[Completion]:
            return answer(
                ctx,
                role,
                request,
                send_progress,
                sampling={},
                # The other rollouts may be ahead or behind, so only this one's calls are counted.
                seed=ctx.seed(f"rollout {self._index}/{number}"),
                earlier=earlier,
                is_wanted=lambda: call in self._answering,
            )

        try:
            completion = await self._conversations[call.role].add(request, answer_after)
        except REFUSED_ERRORS as error:
            if isinstance(error, Outage):  # of another model; the agent may hide that in a reward
                self.outage = str(error)
            call.send(refusal_for(error))
            return
        self.last_reply = "" if completion.turns[0].truncated else completion.messages[0]["content"]
        call.send(completion)
