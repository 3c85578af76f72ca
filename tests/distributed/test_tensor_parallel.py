import pytest

from hf_paged.engine.ranks import rank_timeout
from tests.distributed import rank_checks
from tests.distributed.launching import torchrun

pytestmark = pytest.mark.xdist_group("ranks")  # one worker sets up the module's fixture


@pytest.fixture(scope="module")
def outcomes(folder, request):
    chosen = [item.callspec.params["name"] for item in request.session.items if item.originalname == "test_two_ranks"]
    torchrun(folder, rank_checks.__name__, *chosen)
    return folder


@pytest.mark.system
@pytest.mark.sweep
@pytest.mark.parametrize("name", rank_checks.CHECKS)
def test_two_ranks(outcomes, name):
    for rank in range(1 if name == "a_rank_dies" else 2):
        outcome = (outcomes / f"{name}.{rank}").read_text()
        assert outcome == "passed", f"rank {rank}: {outcome}"


@pytest.mark.parametrize("text", ["soon", "0", "-1", "inf", "nan"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("HF_PAGED_RANK_TIMEOUT", text)
    with pytest.raises(ValueError, match="HF_PAGED_RANK_TIMEOUT"):
        rank_timeout()
