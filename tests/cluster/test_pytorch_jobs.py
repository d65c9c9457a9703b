"""One PyTorch script alone, and killed and resumed with input workers and a system."""

import json
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_killed_job_with_workers_ends_on_the_bits_of_a_single_task(run, serve):
    pytest.importorskip("torch")
    script = "python", Path(__file__).with_name("pytorch_job.py")
    job = "csrun_wse", "--tasks-per-node=3", *script, "job", serve("24x24").address
    code, said = run(*job, 8)
    assert code != 0 and sorted(x.name for x in Path("job").glob("*.mdl"))[-1] == "006.mdl", said
    for command in job, (*script, "alone", "local"):
        code, said = run(*command)
        assert code == 0 and "Traceback" not in said, said
    found, alone = (json.loads(Path(name, "found.json").read_text()) for name in ("job", "alone"))
    assert found["weights"] == alone["weights"]
    assert found["readers"] == [1, 2] and found["plain"] == [0, 1, 2, 0]
