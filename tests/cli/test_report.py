import json
import time
import uuid

import pytest

from draftloop.data.traces import Trace
from draftloop.data.traffic import Traffic
from draftloop.registry.runs import open_run
from draftloop.report import slices
from draftloop.report.figures import live_figures
from tests.browser import browser_page
from tests.stores import register

MARKUP = '<img src=x onerror="document.title=1"></table>{{ 7 * 7 }}'


@pytest.fixture
def report(cli, config, route, useless, tmp_path):
    """Sixteen requests at plain speed, and then sixteen at three times that."""
    for _ in range(2):
        cli("promote", register(route, useless, decision=MARKUP))
    cli("rollback")
    route.record(1, "kept", MARKUP)
    for name in route.name, route.sibling("new").name:
        traces = [
            Trace([1] * 14, 1, "{}", "", 1, accepted, time.time() - 99 + at, str(at), passes=passes)
            for at, (accepted, passes) in enumerate([([0] * 12, 12)] * 16 + [([3] * 3, 4)] * 16)
        ]
        Traffic(config.home, name).add("f", traces, [], ())
    return json.loads(cli("report", tmp_path / "report.html", "--json"))


def test_the_report_has_each_routes_figures_and_every_move_with_its_reason(cli, report, tmp_path):
    default, new = report["routes"]
    assert (new["route"], new["versions"], new["live"]["requests"]) == ("new", [], 32)
    live = default["live"]
    assert (live["tokens_per_step"], live["speedup"]) == (1.6, 1.5)
    assert live["time_saved"] == pytest.approx(1 / 3)
    assert live["acceptance_by_position"] == [0.2] * 3
    assert [point[1:] for point in live["points"]] == [[1, 1], [1, 1], [4, 3], [4, 3]]
    moves = {(version, stage): reason for _, version, stage, reason in default["events"]}
    assert set(moves) == {(1, "promoted"), (2, "promoted"), (2, "rolled back"), (1, "kept")}
    assert moves[2, "rolled back"] == "an operator returned to version 1"
    assert "<img" not in (tmp_path / "report.html").read_text()
    only = json.loads(cli("report", tmp_path / "report.html", "--json", "--route", "new"))
    assert only["routes"] == [new]


def test_an_empty_home_has_a_report_and_a_bad_path_is_named(cli, tmp_path):
    cli("report", tmp_path / "report.html")
    assert "Nothing is registered" in (tmp_path / "report.html").read_text()
    assert "absent/report.html: No such" in cli("report", tmp_path / "absent/report.html", status=2)


@pytest.mark.clients
def test_a_browser_shows_the_report_from_one_file_with_text_as_text(report, tmp_path):
    with browser_page(420, 800) as page:
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(address := (tmp_path / "report.html").as_uri())
        assert (events, page.title()) == ([address], "draftloop report")
        assert page.locator("dd").all_inner_texts()[:4] == ["33%", "1.50×", "1.60", "32"]  # noqa: RUF001
        assert page.get_by_role("cell", name=MARKUP).count() == 3
        assert [chart.bounding_box()["width"] > 300 for chart in page.locator("svg").all()] == [
            True
        ] * 2
        assert page.evaluate("document.documentElement.scrollWidth") <= 420


@pytest.fixture
def story(cli, config, route, useless, tmp_path):
    """A poor drafter alone and then under load, a retrain, a trial, and a good drafter."""
    route.promote(register(route, useless))

    def serve(version, concurrency, accepted, drafted):
        facts = {"passes": len(accepted) + drafted / 4, "drafted_steps": drafted}
        traces = [
            Trace(
                [1] * 42, 1, "{}", "", version, accepted, time.time(), uuid.uuid4().hex,
                concurrency=concurrency, **facts,
            )
            for _ in range(16)
        ]  # fmt: skip
        Traffic(config.home, route.name).add("f", traces, [], ())

    serve(1, 1.0, [1] + [0] * 38, 8)
    serve(1, 30.0, [0] * 40, 0)
    with open_run(route, "retrain", {}, tmp_path / "marker") as run:
        route.register(useless, run.id, {})
    route.record(2, "canary", "it is tried")
    serve(2, 1.0, [3] * 10, 10)
    route.record(2, "promoted", "it is faster")
    route.promote(2)
    [section] = json.loads(cli("report", tmp_path / "report.html", "--json"))["routes"]
    return section


def test_the_report_tells_a_poor_drafter_from_load_and_shows_what_one_stream_gains(story):
    rows = [(x["version"], x["streams"], x["figures"]["finding"]) for x in story["live"]["by_load"]]
    assert rows == [(2, "1", slices.GAINS), (1, "1", slices.POOR), (1, "over 16", slices.OFF)]
    assert (story["one_stream"]["version"], story["one_stream"]["figures"]["speedup"]) == (2, 3.2)
    assert [period["kind"] for period in story["periods"]] == ["load", "retrain", "trial"]
    assert all(period["start"] <= period["end"] for period in story["periods"])


def test_no_point_of_the_chart_reaches_across_a_pause():
    times = [*range(20), *range(100, 103)]
    live = live_figures(Trace([1] * 3, 1, "{}", "", 1, [0], at, str(at)) for at in times)
    assert [(x.start, x.end) for x in live.stretches] == [(0, 9), (10, 19), (100, 102)]


@pytest.mark.parametrize(
    ("concurrency", "drafted", "kept", "finding"),
    [
        (1, 100, 60, slices.COSTLY),
        (1, 30, 2, slices.POOR),
        (1, 0, 0, None),  # no drafter, or a client that asked for none
        (8, 100, 60, slices.CROWDED),
        (8, 30, 15, slices.OFF),
        (8, 30, 1, slices.POOR),
        (None, 0, 0, None),
    ],
)
def test_each_cause_of_no_gain_has_its_finding(concurrency, drafted, kept, finding):
    request = slices.Served(0, 1, 100 + kept, 100, 100 + kept, drafted, kept, concurrency)
    assert slices.slice_of([request]).finding == finding


@pytest.mark.clients
def test_a_browser_shows_a_retrain_a_trial_and_a_period_under_load(story, tmp_path):
    with browser_page(1100, 900) as page:
        page.goto((tmp_path / "report.html").as_uri())
        for label in "Retrain", "Trial", "Under load":
            assert page.locator("svg").get_by_text(label, exact=True).is_visible()
        assert "3.20" in page.locator("h3:has-text('One stream, with version 2') + dl").inner_text()
        assert page.get_by_role("cell", name=slices.OFF).is_visible()
