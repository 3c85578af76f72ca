"""Real clients of the server."""

import pytest

pytest.importorskip("lm_eval")
pytest.importorskip("langchain_openai")

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from tests.clients.test_evaluation import SHOTS, requests
from tests.server.support import CONTINUOUS, serving
from tests.server.test_messages import CALL, writing
from tests.support.models import byte_tokenizer


@pytest.mark.parametrize("batch_size", [1, 4])
def test_lm_eval_gets_the_scores_of_its_own_model(tmp_path, batch_size):
    byte_tokenizer(pad=True).save_pretrained(tmp_path)
    with serving() as server:
        settings = {"tokenizer": str(tmp_path), "max_length": 200, "batch_size": batch_size}
        remote = LocalCompletionsAPI(base_url=f"{server.url}/v1/completions", model="default", **settings)
        local = HFLM(server.stock, **settings)
        pairs = [(f"{SHOTS}Q: {question}\nA: ", answer) for question in ("two?", "é?") for answer in ("yes", "no")]
        actual, expected = (each.loglikelihood(requests("loglikelihood", *pairs)) for each in (remote, local))
        assert [value for value, _ in actual] == pytest.approx([value for value, _ in expected], abs=1e-3)
        assert [is_greedy for _, is_greedy in actual] == [is_greedy for _, is_greedy in expected]
        texts = requests("loglikelihood_rolling", (SHOTS,))
        assert remote.loglikelihood_rolling(texts) == pytest.approx(local.loglikelihood_rolling(texts), abs=1e-2)
        calls = requests("generate_until", (SHOTS, {"until": ["\n"], "max_gen_toks": 9}))
        assert remote.generate_until(calls) == local.generate_until(calls)
        assert server.routes == CONTINUOUS


def test_langchain_completes_a_tool_call():
    @tool
    def weather(unit: str) -> str:
        """Tell the temperature."""
        return f"3 {unit}"

    with writing(CALL) as server:
        model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model="default", temperature=0)
        model = model.bind_tools([weather])
        asked = model.invoke("Is it cold?")
        result = weather.invoke(asked.tool_calls[0])
        assert result.content == "3 C"
        first, *others = model.stream(["Is it cold?", asked, result])
        assert sum(others, first).tool_calls[0]["args"] == {"unit": "C"}
