"""Opens a GGUF file, or says which package that needs."""

from pathlib import Path
from typing import TYPE_CHECKING

from tensmith.llm.extras import require_extra

if TYPE_CHECKING:
    from tensmith.llm.gguf.files import GgufFile


def open_gguf(path: Path) -> "GgufFile":
    require_extra(("gguf",), job="reading a GGUF file")
    from tensmith.llm.gguf.files import GgufFile

    return GgufFile(path)
