"""Writes a reply as a response of the Responses API, or as the events of its stream."""

import dataclasses
import json
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from marsjax.server.replies import Completion, Logprobs, Progress, Result, calls_as_sent
from marsjax.server.requests import Refusal

_Json = dict[str, Any]


class _TextKind(NamedTuple):
    """The API's names for a kind of text, in its item and in its events."""

    item: str
    field: str
    """The item's list of parts."""
    part: str
    part_event: str
    text_event: str


_MESSAGE = _TextKind("message", "content", "output_text", "content_part", "output_text")
_REASONING = _TextKind("reasoning", "content", "reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _TextKind(
    "reasoning", "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text"
)


@dataclasses.dataclass
class _OpenText:
    """The item that is being written."""

    kind: _TextKind
    item: _Json
    place: _Json
    """The fields by which an event names its part."""
    sent: str = ""


class ResponseWriter:
    """Writes one response. A whole response is what the events of its stream would build."""

    def __init__(
        self,
        echoed: Mapping[str, Any],
        as_summary: bool,
        store: Callable[[str, Sequence[_Json]], None],
    ) -> None:
        """`echoed` are the request's fields that a response repeats.

        With `as_summary`, thinking is sent as a summary. `store` gets the id and the last output.
        """
        self._id = _new_id("resp")
        self._head = {"id": self._id, "object": "response", "created_at": int(time.time())}
        self._head |= {**echoed, "error": None, "incomplete_details": None, "usage": None}
        self._thinking_kind = _SUMMARY if as_summary else _REASONING
        self._store = store
        self._output: list[_Json] = []
        self._open: _OpenText | None = None
        self._thinking_sent = ""
        self._logprobs: Logprobs = ()
        self._logprobs_sent = 0
        self._unsent: list[_Json] = []
        self._sequence_number = 0
        started = self._head | {"status": "in_progress", "output": []}
        self._emit("response.created", response=started)
        self._emit("response.in_progress", response=started)

    def whole(self, completion: Completion) -> _Json:
        """Returns the body of a response that is not streamed."""
        self._advance(completion)
        return self._finish(completion)

    def events(self, result: Result) -> list[dict[str, str]]:
        """Returns the events that bring a stream up to this result."""
        if isinstance(result, Refusal):
            # OpenAI's client raises for the nested form, and its types have the flat one.
            error = result.body["error"]
            flat = {name: error[name] for name in ("code", "message", "param")}
            self._emit("error", **flat, error=error)
        else:
            self._advance(result)
        if isinstance(result, Completion):
            response = self._finish(result)
            self._emit(f"response.{response['status']}", response=response)
        events, self._unsent = self._unsent, []
        return [{"event": event["type"], "data": json.dumps(event)} for event in events]

    def _advance(self, result: Progress | Completion) -> None:
        """Writes the thinking and the text that are new."""
        [message] = result.messages
        self._logprobs = result.logprobs[0] if result.logprobs else ()
        thinking = message.get("reasoning_content", "")
        if not self._thinking_sent.startswith(thinking):
            if self._open and self._open.kind is _MESSAGE:
                self._close(self._open, "")  # a late tag has turned its text into thinking
            self._write(self._thinking_kind, thinking.removeprefix(self._thinking_sent))
            self._thinking_sent = thinking
        sent = self._open.sent if self._open and self._open.kind is _MESSAGE else ""
        if message["content"] != sent and message["content"].startswith(sent):
            self._write(_MESSAGE, message["content"].removeprefix(sent))

    def _finish(self, completion: Completion) -> _Json:
        """Closes the open item, writes the calls, and returns the response, which it stores."""
        [message] = completion.messages
        calls, is_truncated = calls_as_sent(message), completion.is_truncated(0)
        status = "incomplete" if is_truncated else "completed"
        has_text = self._open is not None and self._open.kind is _MESSAGE
        is_silent = not (has_text or calls or (is_truncated and self._open))
        if is_silent or (has_text and len(self._logprobs) > self._logprobs_sent):
            self._write(_MESSAGE, "")
        if text := self._open:
            self._close(text, message["content"] if text.kind is _MESSAGE else text.sent, status)
        for call in calls:
            self._write_call(call)
        self._store(self._id, self._output)
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": self._output,
            "usage": _usage(completion),
        }

    def _write(self, kind: _TextKind, delta: str) -> None:
        """Adds text to the open item if it is of this kind, and otherwise to a new one."""
        if self._open and self._open.kind is not kind:
            self._close(self._open, self._open.sent)
        text = self._open = self._open or self._start(kind)
        text.sent += delta
        fields: _Json = {"delta": delta}
        if kind is _MESSAGE:
            fields["logprobs"] = self._logprobs[self._logprobs_sent :]
            self._logprobs_sent = len(self._logprobs)
        self._emit(f"response.{kind.text_event}.delta", **text.place, **fields)

    def _start(self, kind: _TextKind) -> _OpenText:
        item: _Json = {"type": kind.item, "status": "in_progress", kind.field: []}
        if kind is _MESSAGE:
            item |= {"id": _new_id("msg"), "role": "assistant"}
        else:
            item |= {"id": _new_id("rs"), "summary": []}
        place = self._add_item(item) | {f"{kind.field}_index": 0}
        self._emit(f"response.{kind.part_event}.added", **place, part=_part(kind, "", ()))
        return _OpenText(kind, item, place)

    def _close(self, text: _OpenText, final: str, status: str = "completed") -> None:
        kind, part = text.kind, _part(text.kind, final, self._logprobs)
        fields = {name: part[name] for name in ("text", "logprobs") if name in part}
        self._emit(f"response.{kind.text_event}.done", **text.place, **fields)
        self._emit(f"response.{kind.part_event}.done", **text.place, part=part)
        self._end_item(text.item | {"status": status, kind.field: [part]})
        self._open = None

    def _write_call(self, call: _Json) -> None:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], "name": name}
        place = self._add_item(item | {"status": "in_progress", "arguments": ""})
        self._emit("response.function_call_arguments.delta", **place, delta=arguments)
        self._emit("response.function_call_arguments.done", **place, name=name, arguments=arguments)
        self._end_item(item | {"status": "completed", "arguments": arguments})

    def _add_item(self, item: _Json) -> _Json:
        """Announces the next item, and returns the fields by which an event names it."""
        self._emit("response.output_item.added", output_index=len(self._output), item=item)
        return {"item_id": item["id"], "output_index": len(self._output)}

    def _end_item(self, item: _Json) -> None:
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._unsent.append({"type": kind, "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1


def _part(kind: _TextKind, text: str, logprobs: Logprobs) -> _Json:
    part = {"type": kind.part, "text": text}
    return {**part, "annotations": [], "logprobs": logprobs} if kind is _MESSAGE else part


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _usage(completion: Completion) -> _Json:
    return {
        "input_tokens": completion.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": completion.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        "total_tokens": completion.prompt_tokens + completion.completion_tokens,
    }
