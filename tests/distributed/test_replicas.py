import pytest

from tests.distributed.launching import free_port, python, recipe, stock_completions

AFTERWARDS = """
stats = hf_paged.stats(generator._session.base)
assert (state.num_processes, stats.route, stats.prompt_tokens) == (2, "continuous", 3), stats
"""


@pytest.mark.system
def test_the_accelerate_recipe(folder):
    (folder / "script.py").write_text(recipe("Replicas") + AFTERWARDS)
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    output = python(
        folder, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", *address, "script.py"
    )
    assert str(stock_completions(folder, ["one two", "three", "four five six"])) in output
