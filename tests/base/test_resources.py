import pytest

from tensmith.base.resources import Resource, close_all, live_resources


def test_a_resource_is_counted_until_it_is_released_once():
    releases = []
    resource = Resource("widgets", lambda: releases.append(1))
    assert live_resources()["widgets"] == 1 and not resource.closed
    resource.close()
    resource.close()
    assert releases == [1] and resource.closed and "widgets" not in live_resources()


def test_a_dropped_resource_is_released_with_a_warning():
    releases = []
    with pytest.warns(ResourceWarning, match="the widget was never closed"):
        Resource("widgets", lambda: releases.append(1), "the widget")
    assert releases == [1] and "widgets" not in live_resources()


def test_every_step_of_a_close_is_taken_even_if_one_fails():
    taken = []
    failing = Resource("widgets", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        close_all([lambda: taken.append("first"), failing.close, lambda: taken.append("last")])
    assert taken == ["first", "last"] and "widgets" not in live_resources()
