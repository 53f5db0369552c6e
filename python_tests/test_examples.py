import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_improves_what_it_reports(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    before, after = map(float, capsys.readouterr().out.rsplit(":", 1)[1].split("->"))
    assert after < before
