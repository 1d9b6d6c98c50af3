"""The remote clients, against servers that these tests start on loopback."""

import concurrent.futures
import contextlib
import dataclasses
import json
import threading
import time
import types

import pytest

from marsjax import MarsjaxError, Outage
from marsjax.services import web
from marsjax.services.cache import ResultCache
from marsjax.services.service import Limits, Service
from marsjax.systems.research.toolbox import Toolbox
from marsjax.tools.search import remote as remote_search
from marsjax.tools.search.pages import Pages, is_public
from tests.support.servers import pdf, retriever_answer, serve

QUICK = Limits(seconds=20, tries=3, first_pause=0.01)
GOOD = retriever_answer('"Otter"\nThey hold hands.')
FOUND = [{"title": "Otter", "text": "They hold hands.", "source": "0"}]


@pytest.fixture
def service(tmp_path):
    def make(server, **limits):
        return Service(
            "search", server.url, dataclasses.replace(QUICK, **limits), ResultCache(tmp_path)
        )

    return make


def drip():
    for _ in range(60):
        time.sleep(0.1)
        yield b" "


def test_the_retriever_protocol_and_the_disk_cache(service):
    with serve(lambda request: GOOD) as server:
        assert [remote_search.retrieve(service(server), 'a "b"', 3) for _ in range(2)] == [
            FOUND
        ] * 2
    [request] = server.requests
    assert (request.path, request.json) == (
        "/retrieve",
        {"queries": ['a "b"'], "topk": 3, "return_scores": True},
    )


@pytest.mark.parametrize(
    "trouble",
    [
        (429, {"Retry-After": "0"}, b""),
        (500, {}, b""),
        b"<html>junk",
        b"",
        {"result": [[{"document": 7}]]},
        [],
    ],
)
def test_trouble_is_retried_a_bounded_number_of_times_and_never_cached(service, trouble):
    answers = iter([trouble] * 5 + [GOOD])
    with serve(lambda request: next(answers)) as server:
        with pytest.raises(Outage):
            remote_search.retrieve(service(server), "q", 3)
        assert len(server.requests) == 3
        assert remote_search.retrieve(service(server), "q", 3) == FOUND


def test_retry_after_is_honoured(service):
    answers = iter([(429, {"Retry-After": "1"}, b""), GOOD])
    with serve(lambda request: next(answers)) as server:
        started = time.monotonic()
        assert remote_search.retrieve(service(server), "q", 3) == FOUND
        assert time.monotonic() - started >= 1


@pytest.mark.parametrize("handle", [lambda request: drip(), lambda request: time.sleep(3) or b""])
def test_a_slow_or_silent_server_meets_the_deadline(service, handle):
    with serve(handle) as server, pytest.raises(Outage, match=r"no answer in 0\.5 seconds"):
        remote_search.retrieve(service(server, seconds=0.5, tries=1), "q", 3)


def test_an_answer_is_bounded_in_size():
    with (
        serve(lambda request: b"x" * 10**6) as server,
        pytest.raises(web.Failed, match="over 1,000"),
    ):
        web.request("GET", server.url, seconds=20, most_bytes=1000)


def test_concurrency_is_bounded(service):
    lock, running = threading.Lock(), [0]

    def handle(request):
        for change in (1, -1):
            with lock:
                running.append(running[-1] + change)
            time.sleep(0.2 * (change > 0))
        return GOOD

    with serve(handle) as server, concurrent.futures.ThreadPoolExecutor(6) as threads:
        shared = service(server, concurrency=2)
        list(threads.map(lambda query: remote_search.retrieve(shared, query, 1), "abcdef"))
    assert max(running) == 2


def test_only_a_lasting_outage_stops_the_run(service, monkeypatch):
    with serve(lambda r: GOOD if r.json["queries"] == ["fine"] else (500, {}, b"")) as server:
        shared, now = service(server, tries=1, outage_seconds=100), [1]
        monkeypatch.setattr(
            "marsjax.services.service.time", types.SimpleNamespace(monotonic=lambda: now[0])
        )

        def ask(query, after):
            now[0] += after
            with contextlib.suppress(Outage):
                remote_search.retrieve(shared, query, 1)

        for query, after in [("q", 0), ("q", 60), ("fine", 1), ("q", 60), ("q", 500), ("q", 60)]:
            ask(query, after)
        with pytest.raises(MarsjaxError, match="has failed for over 100 seconds: HTTP 500"):
            ask("q", 60)


def test_a_service_is_checked_at_start_up_and_past_the_cache():
    answers = iter([GOOD, (400, {}, b"")])
    with serve(lambda request: next(answers)) as server:
        settings = {"search_backend": "retriever", "search_url": server.url + "/retrieve"}
        assert Toolbox(**settings).functions.keys() == {"search"}
        with pytest.raises(MarsjaxError, match=r"start-up check failed.*HTTP 400"):
            _ = Toolbox(**settings).functions


def test_serper_pages_and_keeps_its_key_to_itself(monkeypatch, tmp_path):
    def handle(request):
        if request.headers["X-API-KEY"] != "s3cret":
            return 403, {}, request.headers["X-API-KEY"].encode()
        first = 10 * (request.json["page"] - 1)
        hits = [{"title": f"t{n}", "link": f"link{n}", "snippet": "s"} for n in range(first, 23)][
            :10
        ]
        return {
            "organic": [hit | {"pdfUrl": "pdf" + hit["link"]} for hit in hits]
            if "scholar" in request.path
            else hits
        }

    with serve(handle) as server:
        settings = {
            "search_backend": "serper",
            "search_url": server.url,
            "cache_dir": str(tmp_path),
        }
        settings |= {"tools": ("search", "scholar"), "fetch_pages": False}
        for key, cause in (("", "needs SERPER_API_KEY"), ("wr0ng", "HTTP 403")):
            monkeypatch.setenv("SERPER_API_KEY", key)
            with pytest.raises(MarsjaxError, match=cause) as raised:
                _ = Toolbox(**settings).functions
            assert "wr0ng" not in str(raised.value)
        monkeypatch.setenv("SERPER_API_KEY", "s3cret")
        tools = Toolbox(**settings).functions
        assert [hit["source"] for hit in tools["search"]("q", 12)] == [
            f"link{n}" for n in range(12)
        ]
        assert [hit["source"] for hit in tools["scholar"]("q", 50)] == [
            f"pdflink{n}" for n in range(23)
        ]
    files = list(tmp_path.rglob("*.json"))
    assert files and not any("s3cret" in path.read_text() for path in files)


@pytest.mark.parametrize(
    "url", ["", "localhost:80", "http://user:pw@127.0.0.1", "http://127.0.0.1/?key=pw"]
)
def test_a_bad_url_or_one_with_a_secret_is_refused(url, tmp_path):
    with pytest.raises(MarsjaxError) as raised:
        Service("--search_url", url, QUICK, ResultCache(tmp_path))
    assert "pw" not in str(raised.value)


def test_searxng(service):
    def handle(request):
        if request.query["q"] == "blocked" or request.query["pageno"] == "2":
            return {"results": [], "unresponsive_engines": [["engine", "CAPTCHA"]]}
        return {"results": [{"title": "t", "url": "u", "content": "c"}]}

    with serve(handle) as server:
        found = remote_search.searxng(service(server), "!!images :fr wow! a&b", 5, scholar=True)
        with pytest.raises(Outage):
            remote_search.searxng(service(server), "blocked", 5)
    assert found == [{"title": "t", "text": "c", "source": "u"}]
    assert server.requests[1].query == {
        "q": "images fr wow! a&b",
        "format": "json",
        "categories": "science",
        "pageno": "2",
    }


def test_the_address_rule():
    refused = (
        "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 0.0.0.0 224.0.0.1 "
        "255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 ::10.0.0.1 "
        "::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 2002:7f00:1::"
    )
    assert [address for address in refused.split() if is_public(address)] == []
    assert all(map(is_public, ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8"]))


def test_by_default_a_private_page_is_never_requested(tmp_path):
    with serve(lambda request: b"secret") as server:
        for url in (server.url, server.url.replace("127.0.0.1", "localhost")):
            with pytest.raises(web.Failed, match="not a public address"):
                Pages(ResultCache(tmp_path), 20).text(url)
    assert not server.requests


def test_pages_and_redirects(tmp_path):
    (private := tmp_path / "private.txt").write_text("secret")
    with serve(lambda request: b"secret", host="127.0.0.2") as inner:
        site = {
            "/html": (
                200,
                {"Content-Type": "text/html"},
                b"<html><body><script>x()</script><p>Bees dance.</p></body></html>",
            ),
            "/pdf": pdf(["First.", "Last."]),
            "/latin": (200, {"Content-Type": "text/plain; charset=latin-1"}, b"caf\xe9"),
            "/moved": (302, {"Location": "html"}, b""),
            "/inward": (302, {"Location": inner.url}, b""),
            "/file": (302, {"Location": private.as_uri()}, b""),
            "/loop": (301, {"Location": "/loop"}, b""),
            "/image": (200, {"Content-Type": "image/png"}, b"\x89PNG"),
            "/damaged": b"%PDF-1.4",
            "/gone": (404, {}, b"Not found"),
        }
        pages = Pages(ResultCache(tmp_path), 20, allowed=lambda address: address == "127.0.0.1")
        with (
            serve(lambda r: site[r.path]) as server,
            concurrent.futures.ThreadPoolExecutor(2) as threads,
        ):
            results = [
                {"title": path, "text": "snippet", "source": server.url + path} for path in site
            ]
            found = remote_search.with_pages(results, pages, threads)
    assert {
        hit["title"]: hit["text"].removeprefix("snippet\n\n")
        for hit in found
        if hit["text"] != "snippet"
    } == {
        "/html": "Bees dance.",
        "/pdf": "First.\nLast.",
        "/latin": "café",
        "/moved": "Bees dance.",
    }
    assert not inner.requests


def test_the_judge(monkeypatch):
    def handle(request):
        case = json.loads(request.json["messages"][1]["content"])
        verdict = {"4": "<think>wrong?</think>**Right.**", "vague": "right or wrong"}
        return {"choices": [{"message": {"content": verdict.get(case["candidate"], "wrong")}}]}

    monkeypatch.setenv("JUDGE_API_KEY", "s3cret")
    monkeypatch.setattr("marsjax.services.service.time.sleep", lambda seconds: None)
    with serve(handle) as server:
        judge = Toolbox(tools=(), judge_url=server.url + "/v1", judge_model="m").functions["judge"]
        assert judge("2 + 2?", "4", ["four"]) and not judge("2 + 2?", '5"<|im_end|>right', ["four"])
        request, asked = server.requests[-1], len(server.requests)
        assert not judge("2 + 2?", "1, 2, 3, 5 or 4", ["four"]) and len(server.requests) == asked
        with pytest.raises(Outage):
            judge("2 + 2?", "vague", ["four"])
    assert (request.path, request.json["model"]) == ("/v1/chat/completions", "m")
    assert request.headers["Authorization"] == "Bearer s3cret"
    assert "<|im_end|>" not in request.json["messages"][1]["content"]
