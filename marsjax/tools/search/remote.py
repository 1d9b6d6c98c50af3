"""Search through a Search-R1 retriever, Serper or SearXNG."""

import concurrent.futures
import functools
import math
import re
from collections.abc import Callable
from typing import Any

from marsjax.data.corpus import split_contents
from marsjax.errors import MarsjaxError, require
from marsjax.files.text import well_formed
from marsjax.services import web
from marsjax.services.service import Denied, Service, Unavailable
from marsjax.tools.search.pages import Pages

Result = dict[str, Any]
"""One search result: its `title`, `text` and `source`, all strings."""

SERPER_URL = "https://google.serper.dev"
COMMON_WORD = "water"
"""A query for which any working search finds something."""
_PAGE_SIZE = 10
_RERANKED = 10  # the passages that Search-R1's reranker chooses from, unless it is told otherwise


class _NoHitsForNow(Exception):
    """An empty result that must not be cached, since a suspended engine may come back."""

    def __init__(self, suspended: set[str]) -> None:
        super().__init__()
        self.suspended = suspended


def retrieve(service: Service, query: str, count: int) -> list[Result]:
    """Returns the best `count` passages from a Search-R1 retrieval server.

    Its GPU index cannot search concurrently, so queries are batched into one request at a time.
    """
    query = well_formed(query)
    path = "" if service.url.endswith("/retrieve") else "/retrieve"

    def body(queries: list[str]) -> dict[str, Any]:
        # Its plain server reads `topk`, and the one that reranks reads the others.
        counts = {"topk": count, "topk_rerank": count, "topk_retrieval": max(count, _RERANKED)}
        return {"queries": queries, **counts, "return_scores": True}

    def send(queries: list[str]) -> list[list[Result]]:
        def read(answer: Any) -> list[list[Result]]:
            require(
                len(queries) == 1 or len(answer["result"]) != 1,
                f"--search_url gave one result for {len(queries)} queries; a retriever must answer "
                "every query of a request",
            )
            pairs = zip(queries, answer["result"], strict=True)
            return [[_passage(hit["document"]) for hit in hits] for _, hits in pairs]

        return service.send("POST", path, read, json=body(queries))

    in_a_batch = functools.partial(service.batcher.run, count, query, send)
    return service.cached(path, {"json": body([query])}, in_a_batch)[:count]


def _passage(document: Any) -> Result:
    """Returns a retriever's document, or the text that its reranker gives in place of one."""
    if isinstance(document, str):
        document = {"contents": document}
    title, text = split_contents(document["contents"])
    return _result(title, text, str(document.get("id", "")))


def serper(service: Service, query: str, count: int, scholar: bool = False) -> list[Result]:
    """Returns up to `count` snippets from Serper: of the web, or of Google Scholar."""

    def read(answer: Any) -> list[Result]:
        if answer.keys() & {"error", "message"}:
            raise ValueError("an error")
        return [
            _result(hit.get("title"), hit.get("snippet"), hit.get("pdfUrl") or hit.get("link"))
            for hit in answer.get("organic", ())  # which is left out if there are no hits
        ]

    path = "/scholar" if scholar else "/search"

    def ask(page: int) -> list[Result]:
        return service.ask("POST", path, read, json={"q": query, "page": page})

    return _paged(count, ask)


def searxng(service: Service, query: str, count: int, scholar: bool = False) -> list[Result]:
    """Returns up to `count` snippets from SearXNG: of the web, or of its science category.

    Raises `Outage` if there are none because its engines are suspended.
    """

    def read(page: int, answer: Any) -> list[Result]:
        if not answer["results"] and (engines := answer.get("unresponsive_engines")):
            if page == 1 and not all("suspended" in str(each).lower() for each in engines):
                raise Unavailable("it has no results, and an engine has just failed")
            raise _NoHitsForNow({name for name, *_ in engines})
        return [
            _result(hit.get("title"), hit.get("content"), hit.get("pdf_url") or hit.get("url"))
            for hit in answer["results"]
        ]

    # A word that starts with one of these would choose an engine, a language or a time-out.
    words = re.sub(r"(?<!\S)[!:<?]+", "", query).strip()
    if not words:
        return []
    fields = {"q": words, "format": "json", "categories": "science" if scholar else "general"}
    path = "" if service.url.endswith("/search") else "/search"

    def ask(page: int) -> list[Result]:
        asked = {**fields, "pageno": page}
        try:
            return service.ask("GET", path, functools.partial(read, page), params=asked)
        except Denied as denied:
            if denied.status_code != 403:
                raise
            hint = "SearXNG answers 403 until its settings allow the json format"
            raise MarsjaxError(f"{denied} ({hint})") from None
        except _NoHitsForNow as empty:
            # A usual instance always has some engine suspended, and its answer does not say
            # whether any other was asked. The engines that find a common word do.
            if page == 1:
                check = functools.partial(_require_other_engine, empty.suspended)
                service.send("GET", path, check, params=asked | {"q": COMMON_WORD})
            return []

    return _paged(count, ask)


def _require_other_engine(suspended: set[str], answer: Any) -> None:
    """Raises `Unavailable` unless an answer of SearXNG has a result of an engine besides these."""
    if not {name for hit in answer["results"] for name in hit.get("engines", ())} - suspended:
        raise Unavailable("all its engines are suspended")


def with_pages(
    results: list[Result], pages: Pages, threads: concurrent.futures.Executor
) -> list[Result]:
    """Returns the results, each with its page's text after its snippet.

    Dead links are ordinary, and keep their snippets.
    """

    def with_page(result: Result) -> Result:
        try:
            page = pages.text(result["source"])
        except web.Failed:
            return result
        return {**result, "text": f"{result['text']}\n\n{page}".strip()}

    return list(threads.map(with_page, results))


def _paged(count: int, ask: Callable[[int], list[Result]]) -> list[Result]:
    """Returns up to `count` distinct results, from no more pages than that many would fill.

    A page is often a hit or two short, and another would cost another credit.
    """
    found: dict[str, Result] = {}
    for page in range(1, math.ceil(count / _PAGE_SIZE) + 1):
        on_page = {result["source"] or result["title"]: result for result in ask(page)}
        new = {key: result for key, result in on_page.items() if key not in found}
        found |= new
        if not new or len(found) >= count:
            break
    return list(found.values())[:count]


def _result(title: Any, text: Any, source: Any) -> Result:
    """Returns a result from a service's fields, any of which may be None."""
    return {
        "title": (title or "").strip(),
        "text": (text or "").strip(),
        "source": (source or "").strip(),
    }
