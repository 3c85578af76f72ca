import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_paged
from tests.distributed.launching import recipe, stock_completions
from tests.support.models import batch, check

PARTS = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]


def load(folder, **arguments):
    return AutoModelForCausalLM.from_pretrained(folder / "model", **arguments)


def on_disk(*parts):
    device_map = {part: "disk" if part in parts else "cpu" for part in PARTS}
    return lambda folder, offload: load(folder, device_map=device_map, offload_folder=offload)


PLACEMENTS = {
    "a layer on disk": on_disk("model.layers.1"),
    "both ends on disk": on_disk("model.embed_tokens", "lm_head"),
    "cpu_offload": lambda folder, _: accelerate.cpu_offload(load(folder), torch.device("cpu")),
    "disk_offload": lambda folder, offload: accelerate.disk_offload(load(folder), offload, torch.device("cpu")),
}


@pytest.mark.sweep
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_an_offloaded_model_runs_on_the_kernels(folder, tmp_path, placement):
    stock, model = load(folder), PLACEMENTS[placement](folder, tmp_path)
    offloaded = [name for name, weight in model.named_parameters() if weight.is_meta]
    hf_paged.enable(model, block_size=4, num_blocks=16, preemption="swap")
    inputs = batch(9, 14, 5, 11)

    check(stock, model, **inputs)
    check(stock, model, **inputs, num_beams=2)
    check(stock, model, "lockstep", **inputs, do_sample=True, output_scores=True, return_dict_in_generate=True)
    check(stock, model, "cache", **batch(6, 3), output_hidden_states=True, return_dict_in_generate=True)
    stats = hf_paged.stats(model)
    assert stats.swapped_blocks and stats.cached_tokens
    assert hf_paged.TextGenerator(model, max_new_tokens=8).generate(["one"]) == stock_completions(folder, ["one"])
    assert offloaded and offloaded == [name for name, weight in model.named_parameters() if weight.is_meta]
    torch.testing.assert_close(hf_paged.disable(model)(**inputs).logits, stock(**inputs).logits)


def test_the_recipe(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    exec(recipe("`device_map`"), {})
    assert capsys.readouterr().out.strip() == str(stock_completions(folder, ["one two", "three"]))
