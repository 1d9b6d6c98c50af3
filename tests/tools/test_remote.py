"""Serper and SearXNG, against servers that these tests start on loopback."""

import pytest

from marsjax import MarsjaxError, Outage
from marsjax.services.caches import ResultCache
from marsjax.services.service import Limits, Service
from marsjax.tools.search import remote
from marsjax.tools.toolbox import Toolbox
from tests.support.servers import serve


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


def test_no_hits_is_an_empty_result_and_nine_hits_buy_no_second_page(tmp_path):
    def handle(request):
        hits = [{"link": str(number)} for number in range(9)]
        return {"organic": hits} if request.json["q"] == "nine" else {"searchParameters": {}}

    with serve(handle) as server:
        service = Service("search", server.url, Limits(), ResultCache(tmp_path))
        assert [len(remote.serper(service, query, 10)) for query in ("nine", "none")] == [9, 0]
        assert len(server.requests) == 2


def searxng_with(working, suspended):
    """Returns a handler whose working engines find only a common word."""

    def handle(request):
        hits = [{"url": "u", "engines": working}] if request.query["q"] == "water" else []
        unresponsive = [[name, "Suspended: CAPTCHA"] for name in suspended]
        return {"results": hits if working else [], "unresponsive_engines": unresponsive}

    return handle


def test_searxng_finds_nothing_while_one_engine_is_suspended_and_that_is_not_cached(tmp_path):
    with serve(searxng_with(["bing"], ["brave"])) as server:
        service = Service("search", server.url, Limits(), ResultCache(tmp_path))
        assert remote.searxng(service, "none", 10) == remote.searxng(service, "none", 10) == []
    assert [request.query["q"] for request in server.requests].count("none") == 2


@pytest.mark.parametrize("back_meanwhile", [[], ["brave"]])
def test_searxng_with_all_its_engines_suspended_is_an_outage(back_meanwhile):
    with serve(searxng_with(back_meanwhile, ["bing", "brave"])) as server:
        with pytest.raises(Outage, match="all its engines are suspended"):
            remote.searxng(Service("search", server.url, Limits(tries=1), None), "q", 10)
        with pytest.raises(MarsjaxError, match=r"has failed for over.*suspended"):
            limits = Limits(tries=1, outage_seconds=0)
            remote.searxng(Service("search", server.url, limits, None), "q", 10)


def test_searxng_is_checked_at_start_up(monkeypatch, capsys):
    monkeypatch.setattr("marsjax.services.service._LONGEST_PAUSE", 0)
    refusal = pytest.raises(MarsjaxError, match=r"start-up.*suspended")
    with serve(searxng_with([], ["bing"])) as server, refusal:
        _ = Toolbox(search_backend="searxng", search_url=server.url).functions
    with serve(searxng_with([], [])) as server:
        assert Toolbox(search_backend="searxng", search_url=server.url).functions
    assert "finds nothing for a common word" in capsys.readouterr().err


def test_only_searxngs_own_refusal_is_blamed_on_its_settings():
    def error_of(engine, status):
        with serve(lambda _: (status, {}, b"")) as server, pytest.raises(MarsjaxError) as error:
            engine(Service("search", server.url, Limits(), None), "q", 10)
        return str(error.value)

    assert "allow the json format" in error_of(remote.searxng, 403)
    for other in error_of(remote.searxng, 404), error_of(remote.serper, 403):
        assert other.endswith("check its URL, key and credit")


def test_searxng(tmp_path):
    def handle(request):
        if request.query["q"] == "blocked" or request.query["pageno"] == "2":
            return {"results": [], "unresponsive_engines": [["engine", "CAPTCHA"]]}
        return {"results": [{"title": "t", "url": "u", "content": "c"}]}

    with serve(handle) as server:
        limits = Limits(seconds=20, tries=3, first_pause=0.01)
        service = Service("search", server.url, limits, ResultCache(tmp_path))
        found = remote.searxng(service, "!!images :fr wow! a&b", 15, scholar=True)
        with pytest.raises(Outage):
            remote.searxng(service, "blocked", 5)
    assert found == [{"title": "t", "text": "c", "source": "u"}]
    assert server.requests[1].query == {
        "q": "images fr wow! a&b",
        "format": "json",
        "categories": "science",
        "pageno": "2",
    }
