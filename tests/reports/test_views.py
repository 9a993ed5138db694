"""What the charts are drawn from."""

import dataclasses
import json
import re

import pytest

import memfit
from memfit.core.diagnosis import Diagnosis, Match, Reproduction
from memfit.core.partition import Stage, async_timetable
from memfit.core.run import StepReport
from memfit.core.trace import Site
from memfit.reports import progress
from memfit.reports.estimate import drilldown
from memfit.reports.explain import fixes_view
from memfit.reports.html import fragment
from memfit.reports.render import json_text, plain_text, report_of
from memfit.reports.view import Gantt, Plot, Report, Timeline


def figures(result, kind):
    return [section for section in report_of(result).sections if isinstance(section, kind)]


def test_the_kinds_add_up_at_each_moment_and_match_the_peaks(forecast):
    assert all(sum(point.bytes_by_kind.values()) == point.allocated_bytes for point in forecast.timeline)
    peak = max(forecast.timeline, key=lambda point: point.allocated_bytes)
    tensors = {kind: size for kind, size in forecast.bytes_by_kind.items() if size and kind not in ("cache", "context")}
    assert peak.bytes_by_kind == tensors
    assert "gradients" not in forecast.timeline[0].bytes_by_kind


def test_each_branch_of_the_drilldown_is_the_sum_of_its_parts(forecast):
    def check(branch):
        assert not branch.branches or branch.size_bytes == sum(map(check, branch.branches))
        return branch.size_bytes

    assert check(drilldown(forecast).root) == forecast.peak_allocated_bytes


def test_json_leaves_out_what_only_pages_need(forecast):
    [fields] = json.loads(json_text([forecast]))["results"]
    assert "live_tensors" not in fields and len(fields["largest_tensors"]) == 10


def test_a_sweep_has_a_line_for_each_attention(small):
    results = small(seq=[512, 128], attention=["eager", "sdpa"])
    assert [(each.attention, each.seq) for each in results] == [(a, s) for a in ("eager", "sdpa") for s in (512, 128)]
    assert results[0].peak_allocated_bytes == small(seq=512, attention="eager").peak_allocated_bytes
    memory, time = figures(results, Plot)
    assert [series.name for series in memory.series] == ["--attention eager", "--attention sdpa"]
    assert [(p.x, p.y) for p in memory.series[1].points] == [(f.seq, f.peak_device_bytes) for f in results[:1:-1]]
    assert time.series[0].points[1].y == results[0].step_seconds
    assert "--seq 512,128" in plain_text(results) and "<svg" in fragment(Report("", [memory, time]))


def test_a_sweep_of_many_lines_is_drawn_in_several_charts(small):
    results = small(attention=["eager", "sdpa"], seq=[16, 32], batch=[1, 2, 3, 4], set={"n_layer": 1})
    plots = figures(results, Plot)
    assert [plot.title for plot in plots] == [
        f"Predicted memory against sequence length, with --attention {kind}" for kind in ("eager", "sdpa")
    ]
    drawn = [point.y for plot in plots for series in plot.series for point in series.points]
    assert sorted(drawn) == sorted(each.peak_device_bytes for each in results)
    text = plain_text(results)
    assert text.index("The largest that fits") < text.index("With --attention eager --batch 1,")


def test_a_repeated_value_is_reported_once(small):
    assert len(re.findall(r"^ +4 +fits", plain_text(small(batch=[4, 4, 8])), re.MULTILINE)) == 1
    assert plain_text(small(seq=[256, "256"])) == plain_text(small())


def test_two_charts_can_share_a_scale(forecast):
    def ticks(chart):
        page = fragment(Report("", [dataclasses.replace(chart, reach_bytes=9 * 2**30)]))
        return re.findall(r">([\d.,]+|[MG]iB)</text>", page)

    low, high = (Timeline("", forecast.timeline[::20], outside_bytes=size) for size in (0, 8 * 2**30))
    assert ticks(low) == ticks(high) and "GiB" in ticks(low)


def test_a_notebook_without_widgets_gets_lines_in_place_of_the_bar(monkeypatch):
    shown = []
    monkeypatch.setenv("FORCE_COLOR", "1")  # As a kernel does.
    monkeypatch.setattr("rich.jupyter.display", lambda segments, text: shown.append(text))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr(progress, "find_spec", lambda name: None)
    with progress.RunDisplay(quiet=False) as display:
        display.step(StepReport(1, 0.5, 2.0, 1e-3, 8, 1.0, 0, counts_images=False), total_steps=2)
    [line] = shown
    assert line.startswith("Step 1/2  loss 2.0000")


@pytest.mark.parametrize("schedule", ["1f1b", "async"])
def test_a_pipelines_schedule_has_every_turn_once_and_no_overlap(small, schedule):
    forecast = small(devices=2, parallel="pipeline", grad_accum=6, schedule=schedule, partitioner="contiguous")
    [gantt] = figures(forecast, Gantt)
    assert len({turn[:3] for turn in gantt.turns}) == len(gantt.turns) == 2 * 2 * 6
    for stage in (0, 1):
        times = [time for turn in gantt.turns if turn.stage == stage for time in turn[3:]]
        assert times == sorted(times)
    assert "backward of micro-batch 6" in fragment(Report("", [gantt]))


def test_an_asynchronous_stage_waits_for_its_neighbours():
    turns = {turn[:3]: turn for turn in async_timetable([Stage(0, ("a",)), Stage(1, ("b",), backward_seconds=9)], 4)}
    for number in range(4):
        assert turns["forward", 1, number].start_seconds >= turns["forward", 0, number].end_seconds
        assert turns["backward", 0, number].start_seconds >= turns["backward", 1, number].end_seconds


def test_ipython_shows_the_report_and_not_the_fields(forecast, small):
    formatters = pytest.importorskip("IPython.core.formatters")
    for result, opening in ((forecast, "Tight on t4"), (small(batch=[1, 2]), "The largest of these batches")):
        shown, _ = formatters.DisplayFormatter().format(result)
        assert shown["text/plain"].startswith(opening) and opening in shown["text/html"]


def test_a_list_that_is_no_sweep_any_more_shows_as_a_list(small, tmp_path):
    results = small(batch=[1])
    results[:] = [1, 2]
    assert results._repr_html_() is None and plain_text(results) == "[1, 2]"
    with pytest.raises(memfit.InputError, match="one sweep"):
        results.save_html(tmp_path / "a.html")


def test_a_longer_match_is_named_in_the_headline():
    site = Site(1, "forward", "", "")
    matches = tuple(
        Match(2, seq, {"precision": precision}, site, 1, 1, is_exact=True)
        for seq, precision in ((3072, "fp32"), (6144, "amp-fp16"))
    )
    diagnosis = Diagnosis(backend="cuda", cause="activations", confidence="low", candidates=(), summary="")
    headline = next(fixes_view(diagnosis, Reproduction(None, matches), None))
    assert headline.verdict == "tight" and "--seq 6144 --precision amp-fp16" in headline.details[-1]
