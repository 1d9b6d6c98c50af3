"""The models of `marsjax serve`: the whole system, and each role by itself."""

import dataclasses
import functools
import hmac
import ipaddress
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple
from urllib.parse import urlsplit

from marsjax.core.agents.context import Context
from marsjax.core.agents.system import System, answer_of_system, require_answer
from marsjax.core.agents.turns import Role
from marsjax.errors import CutOff, MarsjaxError, require
from marsjax.files import console
from marsjax.options import Options, Trait, option
from marsjax.server.answering import answer, refusal_for
from marsjax.server.loaded import LoadedSystem
from marsjax.server.replies import Completion, Send, assistant_message
from marsjax.server.requests import ChatRequest, Refusal, bad_field, unknown_model

KEY_VARIABLE = "MARSJAX_API_KEY"
_SYSTEM = "system"
_OWN = Trait.NOT_INHERITED


@dataclasses.dataclass(frozen=True)
class ServerConfig(Options):
    """The flags of `marsjax serve`."""

    host: str = option(
        "127.0.0.1",
        f"The address to listen on. Any but a loopback address needs a key in {KEY_VARIABLE}, "
        "which every request must then give as its bearer token.",
        _OWN,
    )
    port: int = option(
        8000, "The port; 0 takes a free one, which is printed.", _OWN, minimum=0, maximum=65535
    )
    max_requests: int = option(
        256, "The most requests at once. One more gets error 429.", _OWN, minimum=1
    )
    max_request_megabytes: float = option(
        2.0, "The largest body of a request. A larger one gets error 413.", _OWN, above=0
    )

    def require_key_unless_local(self, key: str) -> None:
        """Refuses to open the server to other machines with no key."""
        require(
            key or _is_loopback(self.host),
            f"--host={self.host} lets other machines in, so set {KEY_VARIABLE} to a secret key",
        )


class ServedModels:
    """Answers each request as a task of a loaded system, which a dropped client cancels."""

    def __init__(self, system: System, loaded: LoadedSystem, key: str) -> None:
        self._system = system
        self._roles = {role.name: role for role in system.declare_roles()}
        self._loaded = loaded
        self._key = key
        require(_SYSTEM not in self._roles, f"a role named {_SYSTEM} would hide the whole system")
        self.names = [_SYSTEM, *self._roles]
        self.session = self

    def authorize(
        self, path: Mapping[str, str], headers: Mapping[str, str]
    ) -> "ServedModels | _OneModel":
        """Returns a URL's models, unless a request with these headers may not use them."""
        if self._key:
            scheme, _space, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.encode("latin-1"), self._key.encode())
            if not (scheme.lower() == "bearer" and is_right):
                raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
        elif not _is_loopback(_host_name(headers.get("host", ""))):
            # A web page can point a name of its own at this machine.
            raise Refusal(
                403, f"without {KEY_VARIABLE}, the URL must name localhost or its address"
            )
        if "model" not in path:
            return self
        if path["model"] not in self.names:
            raise unknown_model(path["model"], self.names)
        return _OneModel(self, path["model"])

    def start(self, request: ChatRequest, send: Send) -> Callable[[], object]:
        """Opens a request's task, and returns the function that cancels it."""
        if request.model == _SYSTEM:
            try:
                require_answer(self._system)
            except MarsjaxError as error:
                raise Refusal(400, str(error), "model") from None
            main = functools.partial(self._answer_as_system, _question(request))
        elif role := self._roles.get(request.model):
            main = functools.partial(_answer_as_role, role, request, send)
        else:
            raise unknown_model(request.model, self.names)
        future = self._loaded.start(main)
        future.add_done_callback(functools.partial(_send_result, request, send))
        return future.cancel

    async def _answer_as_system(self, question: str, ctx: Context) -> Completion:
        try:
            text, is_cut_off = await answer_of_system(self._system, ctx, question), False
        except CutOff:
            text, is_cut_off = "", True
        require(isinstance(text, str), f"answer must return a string, not {text!r:.60}")
        tokens = ctx.prompt_tokens, ctx.sampled_tokens
        return Completion([assistant_message(text)], *tokens, is_cut_off=is_cut_off)


class _OneModel(NamedTuple):
    """The model that a base URL names. It answers to any name, as an agent's does in training."""

    session: ServedModels
    name: str

    @property
    def names(self) -> list[str]:
        return [self.name]

    def start(self, request: ChatRequest, send: Send) -> Callable[[], object]:
        return self.session.start(dataclasses.replace(request, model=self.name), send)


async def _answer_as_role(role: Role, request: ChatRequest, send: Send, ctx: Context) -> Completion:
    return await answer(ctx, role, request, send, sampling=request.sampling, seed=request.seed)


def _question(request: ChatRequest) -> str:
    """Returns the question in a request to the whole system, which takes no settings."""
    if request.settings:
        problem = f"is not supported by the model {_SYSTEM}, only by each role's"
        raise bad_field(request.settings[0], problem, "unsupported_parameter")
    if [message["role"] for message in request.messages] != ["user"]:
        problem = f"must be one user's question for the model {_SYSTEM}; a role takes a chat"
        raise bad_field(request.messages_field, problem)
    return str(request.messages[0]["content"])


def _send_result(request: ChatRequest, send: Send, future: Future[Completion]) -> None:
    if future.cancelled():
        return
    if error := future.exception():
        refusal = refusal_for(error, request.messages_field)
        if refusal.status == 500:
            console.warn(f"a request failed\n{''.join(traceback.format_exception(error)).rstrip()}")
        send(refusal)
    else:
        send(future.result())


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
