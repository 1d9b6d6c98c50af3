"""Another model behind an OpenAI-compatible endpoint, as the player of a role."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from marsjax.errors import require
from marsjax.options import Options, Trait, flag
from marsjax.services.service import Limits, Service, bearer

# The server tokenises a whole prompt at once, so a zero-width space keeps these as letters.
_CONTROL = re.compile(r"<(?=[|\uff5c]|/?(?:think|tool_\w+|s|\w+_of_\w+)>)|\[(?=/?INST\])")
_THINKING = re.compile(r"(?:\s*<think>)?(.*)</think>|\s*<think>(.*)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class EndpointConfig(Options):
    endpoint_roles: tuple[str, ...] = flag((), "The roles that another model plays.")
    endpoint_url: tuple[str, ...] = flag(
        (), "An OpenAI-compatible base URL, or one a role.", Trait.CHANGES_NO_SCORE
    )
    endpoint_model: tuple[str, ...] = flag((), "The model's name there, or one a role.")
    endpoint_seconds: float = flag(
        1800.0, "Time for one try at a reply.", Trait.CHANGES_NO_SCORE, above=0
    )
    endpoint_concurrency: int = flag(
        16, "Requests at once, for each role.", Trait.CHANGES_NO_SCORE, minimum=1, maximum=64
    )

    def players(self) -> dict[str, "Endpoint"]:
        """Each has answered a first request."""
        roles, given = self.endpoint_roles, (self.endpoint_url, self.endpoint_model)
        require(
            all(len(items) in (1, len(roles)) for items in given) if roles else not any(given),
            "--endpoint_roles goes with --endpoint_url and --endpoint_model, each of which has "
            "one item, or one for each role",
        )
        patience = max(Limits.outage_seconds, self.endpoint_seconds)
        limits = Limits(self.endpoint_seconds, self.endpoint_concurrency, patience)
        players = {}
        for number, role in enumerate(roles):
            url, model = (items[number % len(items)] for items in given)
            service = Service("--endpoint_url", url, limits, None, bearer("ENDPOINT_API_KEY"))
            players[role] = Endpoint(service, model)
            players[role].check()
        return players


@dataclasses.dataclass(frozen=True)
class Endpoint:
    service: Service
    model: str

    def check(self) -> None:
        greeting = [{"role": "user", "content": "Hello"}]
        self.service.check(lambda: self(greeting, "", [0], {"max_tokens": 1}, ()))

    def __call__(
        self,
        messages: Sequence[Mapping[str, str]],
        opening: str,
        seeds: Sequence[int],
        sampling: Mapping[str, Any],
        stop: Sequence[str],
    ) -> list[dict[str, str]]:
        """For each seed, a reply's `thinking`, `text` and `finish`."""
        sent = [
            {
                "role": "user" if message["role"] == "tool" else message["role"],
                "content": _CONTROL.sub("\\g<0>\u200b", message["content"]),
            }
            for message in messages
        ]
        if opening:  # servers do not agree on how to prefill a reply
            sent[-1]["content"] += f"\n\nBegin your reply with: {opening}"
        body = {"model": self.model, "messages": sent, **sampling}
        return [
            self.service.chat(body | {"seed": seed}, lambda choice: _read(choice, opening, stop))
            for seed in seeds
        ]


def _read(choice: Any, opening: str, stop: Sequence[str]) -> dict[str, str]:
    message = choice["message"]
    thinking = message.get("reasoning_content") or message.get("reasoning") or ""
    text = message.get("content") or ""
    if inline := _THINKING.match(text):
        thinking, text = thinking + (inline[1] or inline[2] or ""), text[inline.end() :]
    text, finish = text.strip(), "length" if choice.get("finish_reason") == "length" else "end"
    if text and not text.startswith(opening.strip()):
        text = opening + text
    # Cut here, since a server would leave the stop string out and not say which it was.
    if ends := [text.index(each) + len(each) for each in stop if each in text]:
        text, finish = text[: min(ends)], "stop"
    return {"thinking": thinking.strip(), "text": text.strip(), "finish": finish}
