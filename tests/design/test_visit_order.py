import pandas as pd
import pytest

from scimmuno._design.event_codes import parse_events
from scimmuno._design.visit_order import sort_visits


@pytest.mark.parametrize(
    "expected",
    [
        ["Day -7", "Day 7", "Day 90"],
        ["D-14", "D-7", "D0", "D7"],
        ["Week 0", "Day 7", "Month 3"],
        ["24 h", "2 days", "1 week"],
        ["visit-1", "visit-2", "visit-10"],
        ["Year 1 Day 0", "Year 1 Day 90", "Year 2 Day 0"],
        ["2020-12-01", "2021-01-15"],
        ["Pre", "Post"],
        ["baseline", "week 2", "week 12"],
    ],
)
def test_visits_are_sorted_chronologically(expected):
    assert sort_visits(pd.Series(expected[::-1])) == expected


@pytest.mark.parametrize(
    "names",
    [["early", "late"], ["acute", "convalescent", "day 7"], ["screening", "baseline"], ["01/12/2020", "15/01/2020"]],
)
def test_visits_without_an_evident_baseline_are_refused(names):
    with pytest.raises(ValueError, match="times"):
        sort_visits(pd.Series(names, name="visit"))


@pytest.mark.parametrize("name", ["relapse_free", "EventFree", "no_progression"])
def test_an_event_column_with_a_negated_name_is_refused(name):
    with pytest.raises(ValueError, match="marks a censored subject"):
        parse_events(pd.Series([0, 1], name=name))
    assert parse_events(pd.Series([0, 1], name="relapse_free_survival_event")).tolist() == [0, 1]
