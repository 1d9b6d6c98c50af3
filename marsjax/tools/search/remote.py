"""Search through a Search-R1 retriever, Serper or SearXNG."""

import concurrent.futures
import functools
import re
from collections.abc import Callable
from typing import Any

from marsjax.data.corpus import split_contents
from marsjax.services import web
from marsjax.services.service import Service
from marsjax.tools.search.pages import Pages

Result = dict[str, Any]
"""`title`, `text` and `source`, all strings."""

SERPER_URL = "https://google.serper.dev"
_MOST_PAGES = 10


def retrieve(service: Service, query: str, count: int) -> list[Result]:
    def read(answer: Any) -> list[Result]:
        [hits] = answer["result"]
        documents = [hit["document"] for hit in hits]
        return [_result(*split_contents(d["contents"]), str(d.get("id", ""))) for d in documents]

    body = {"queries": [query], "topk": count, "return_scores": True}
    path = "" if service.url.endswith("/retrieve") else "/retrieve"
    return service.ask("POST", path, read, json=body)[:count]


def serper(service: Service, query: str, count: int, scholar: bool = False) -> list[Result]:
    def read(answer: Any) -> list[Result]:
        return [
            _result(hit.get("title"), hit.get("snippet"), hit.get("pdfUrl") or hit.get("link"))
            for hit in answer["organic"]
        ]

    path = "/scholar" if scholar else "/search"
    return _paged(count, lambda n: service.ask("POST", path, read, json={"q": query, "page": n}))


def searxng(service: Service, query: str, count: int, scholar: bool = False) -> list[Result]:
    def read(page: int, answer: Any) -> list[Result]:
        if page == 1 and not answer["results"] and answer.get("unresponsive_engines"):
            raise ValueError("the engines behind it failed, which is not the same as no results")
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
        return service.ask("GET", path, functools.partial(read, page), params=asked)

    return _paged(count, ask)


def with_pages(
    results: list[Result], pages: Pages, threads: concurrent.futures.Executor
) -> list[Result]:
    """Each result with its page's text. Dead links are ordinary, and keep their snippets."""

    def whole(result: Result) -> Result:
        try:
            return {**result, "text": f"{result['text']}\n\n{pages.text(result['source'])}".strip()}
        except web.Failed:
            return result

    return list(threads.map(whole, results))


def _paged(count: int, page: Callable[[int], list[Result]]) -> list[Result]:
    found: dict[str, Result] = {}
    for number in range(1, _MOST_PAGES + 1):
        new = {r["source"] or r["title"]: r for r in page(number)}
        if new.keys() <= found.keys():
            break
        found |= {key: result for key, result in new.items() if key not in found}
        if len(found) >= count:
            break
    return list(found.values())[:count]


def _result(title: Any, text: Any, source: Any) -> Result:
    return {
        "title": (title or "").strip(),
        "text": (text or "").strip(),
        "source": (source or "").strip(),
    }
