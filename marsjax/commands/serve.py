"""`marsjax serve`: a trained system, and each of its roles, behind OpenAI's APIs."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from marsjax.commands import load
from marsjax.commands.config import ServeConfig
from marsjax.commands.parsing import SERVE
from marsjax.devices.signals import stop_requests
from marsjax.files import console
from marsjax.server import app
from marsjax.server.served import KEY_VARIABLE, ServedModels
from marsjax.services.service import key_from

PARSER = SERVE


def run(config: ServeConfig) -> None:
    """Serves until SIGINT or SIGTERM."""
    stopping = threading.Event()
    with serving(config) as (url, names), stop_requests(lambda _: stopping.set()):
        console.say(f"serving {', '.join(names)} at {url}")
        stopping.wait()


@contextlib.contextmanager
def serving(config: ServeConfig) -> Iterator[tuple[str, Sequence[str]]]:
    """Serves within the block, and yields the base URL and the models' names."""
    settings, key = config.server, key_from(KEY_VARIABLE)
    settings.require_key_unless_local(key)
    # The port comes first, so that its being taken shows before minutes of loading.
    with app.listen(settings.host, settings.port) as listener, load.run(config) as loaded:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}/v1"
        models = ServedModels(config.system, loaded, key)
        server = app.Server(
            listener,
            models.authorize,
            max_bytes=int(settings.max_request_megabytes * 1e6),
            max_requests=settings.max_requests,
        )
        try:
            yield url, models.names
        finally:
            loaded.close()  # first, so that the open requests get their error
            server.close()
