import pytest

from hf_paged.engine.ranks import rank_timeout
from tests.distributed import rank_checks
from tests.distributed.launching import torchrun

pytestmark = pytest.mark.xdist_group("ranks")  # one worker sets up the module's fixture


@pytest.fixture(scope="module")
def verdicts(folder):
    torchrun(folder, rank_checks.__name__, *rank_checks.CHECKS)
    return folder


@pytest.mark.parametrize("name", rank_checks.CHECKS)
def test_two_ranks(verdicts, name):
    for rank in range(1 if name == "a_rank_dies" else 2):
        verdict = (verdicts / f"{name}.{rank}").read_text()
        assert verdict == "passed", f"rank {rank}: {verdict}"


@pytest.mark.parametrize("text", ["soon", "0", "-1", "inf", "nan"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("HF_PAGED_RANK_TIMEOUT", text)
    with pytest.raises(ValueError, match="HF_PAGED_RANK_TIMEOUT"):
        rank_timeout()
