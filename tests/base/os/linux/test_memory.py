import platform
import re
from pathlib import Path

import pytest

from tensmith.base.os import return_freed_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such call")
def test_memory_freed_among_live_blocks_goes_back_to_the_system():
    def kilobytes():
        return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    blocks = [b"x" * size for size in [100_000] * 400]
    before = kilobytes()
    del blocks[::2]
    return_freed_memory()
    assert kilobytes() < before - 10_000
