import gc

import pytest

from tensmith.base.garbage import rare_collections


def test_the_threshold_comes_back_after_a_failure():
    before = gc.get_threshold()
    with pytest.raises(KeyError), rare_collections(), rare_collections():
        assert gc.get_threshold()[0] > before[0]
        raise KeyError
    assert gc.get_threshold() == before
