"""Trainers generate on the kernels, whether the model is enabled before or after they are built."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

import hf_paged
from tests.gpu.support import graphs_of
from tests.support.models import assert_route, byte_tokenizer, pair, prompts, text_model

pytestmark = pytest.mark.filterwarnings("ignore")

ON_GPU = torch.cuda.is_available()
BACKEND = "triton" if ON_GPU else "cpu"
QUIET = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
QUIET |= {"use_cpu": not ON_GPU}
TRAINERS = {"GRPO": "trl", "RLOO": "trl", "OnlineDPO": "trl.experimental.online_dpo"}


def reward(completions, **_):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


@pytest.mark.parametrize(
    ("enables_first", "has_lora", "bf16"), [(True, False, True), (False, False, False), (False, True, True)]
)
@pytest.mark.parametrize("name", TRAINERS)
def test_trl(name, enables_first, has_lora, bf16, tmp_path):
    library, model = pytest.importorskip(TRAINERS[name]), text_model()  # the newest TRL has no online DPO
    model.save_pretrained(tmp_path)
    model.config._name_or_path = str(tmp_path)  # from which a reference model is loaded
    sizes = {"max_new_tokens": 5} if name == "OnlineDPO" else {"max_completion_length": 5, "num_generations": 2}
    config = getattr(library, f"{name}Config")(
        str(tmp_path), max_steps=3, per_device_train_batch_size=2, learning_rate=0.01, bf16=bf16, **sizes, **QUIET
    )
    trainer = getattr(library, f"{name}Trainer")(
        model=hf_paged.enable(model) if enables_first else model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [f"a prompt with the number {n}" for n in range(6)]}),
        processing_class=byte_tokenizer(pad=True),
        peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if has_lora else None,
    )
    if not enables_first:
        hf_paged.enable(trainer.model)
    at_first = hf_paged.stats(model).probes
    trainer.train()
    assert_route(model, "continuous", BACKEND)
    assert hf_paged.stats(model).fused == 1 and hf_paged.stats(model).probes <= at_first + 1
    assert not ON_GPU or graphs_of(model)


@pytest.mark.parametrize("enables_first", [True, False])
def test_predict_with_generate(enables_first, tmp_path):
    rows = Dataset.from_dict({"input_ids": prompts(9, 4, 6), "labels": prompts(9, 4, 6)})
    arguments = Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, **QUIET)
    stock, paged = pair(text_model()) if enables_first else (text_model(), text_model())
    collator = DataCollatorForSeq2Seq(byte_tokenizer(pad=True))
    trainers = [Seq2SeqTrainer(model, arguments, collator) for model in (stock, paged)]
    if not enables_first:
        hf_paged.enable(trainers[1].model)
    expected, actual = (trainer.predict(rows, max_new_tokens=6).predictions.tolist() for trainer in trainers)
    assert actual == expected
    assert_route(paged, "continuous", BACKEND)
