import pytest
from click.testing import CliRunner

from tensmith.cli import main
from tests.llm import reciter


@pytest.mark.distributed
def test_workers_draw_the_same_sample_as_one_process(tmp_path_factory):
    command = f"generate {reciter.shared(tmp_path_factory)} hi --temperature 2 --seed 3 --max-tokens 30"
    one, two = (CliRunner().invoke(main, f"{command} --workers {count}") for count in (1, 2))
    assert one.exit_code == two.exit_code == 0 and one.stdout == two.stdout != reciter.TEXT.lstrip() + "\n"
