"""TRL's trainers on real SmolLM2, and their adapter in transformers, the engine and llama.cpp."""

import sys

import peft
import pytest
import torch

from opkiln import hf, llm
from py_tests.support.programs import run
from py_tests.support.real_gguf import real_model

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = [pytest.mark.whole_program, pytest.mark.xdist_group("real_model")]

PROMPT, ANSWER = "The Marrow Lane kiln burns", " hazel and old fence posts."


def train(kind, rows, folder, steps, config=(), **options):
    """Half the steps, and then the others from that checkpoint. Returns the last trainer."""

    def trainer():
        settings = getattr(trl, f"{kind}Config")(
            output_dir=folder,
            max_steps=steps,
            save_steps=steps // 2,
            learning_rate=2e-3,
            logging_steps=1,
            per_device_train_batch_size=2,
            use_cpu=True,
            bf16=False,
            report_to=[],
            disable_tqdm=True,
            **dict(config),
        )
        torch.manual_seed(0)
        return getattr(trl, f"{kind}Trainer")(
            hf.from_gguf(real_model()),
            args=settings,
            train_dataset=datasets.Dataset.from_list(rows * 8),
            processing_class=llm.load_tokenizer(real_model()),
            peft_config=peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
            **options,
        )

    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{steps // 2}"))
    ours, again = (peft.get_peft_model_state_dict(each.model) for each in (whole, resumed))
    assert all(factor.any() for factor in ours.values())
    torch.testing.assert_close(again, ours, rtol=0, atol=1e-5)
    assert resumed.state.global_step == steps
    assert isinstance(whole.model.get_output_embeddings().weight, hf.GgufTensor)
    return whole


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_sft_teaches_an_answer_that_all_three_give(tmp_path):
    trainer = train("SFT", [{"prompt": PROMPT, "completion": ANSWER}], tmp_path, 14)
    assert losses(trainer)[-1] < losses(trainer)[0] / 10
    trainer.save_model(tmp_path / "adapter")

    tokenizer, decoder = trainer.processing_class, llm.Decoder(real_model())
    model = peft.PeftModel.from_pretrained(hf.from_gguf(real_model()), tmp_path / "adapter")
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=12)
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == PROMPT + ANSWER

    converted = tmp_path / "adapter.gguf"
    run(
        sys.executable,
        "-m",
        "opkiln",
        "convert-adapter",
        real_model(),
        tmp_path / "adapter",
        converted,
    )
    for source in (tmp_path / "adapter", converted):
        request = llm.Request(PROMPT, 12, temperature=0, adapter=llm.Adapter(decoder, source))
        assert llm.Engine(decoder).run([request])[0].text == ANSWER
    options = ["--lora", converted, "-p", PROMPT, "-n", "12", "--temp", "0", "-no-cnv"]
    theirs = run("llama-completion", "-m", real_model(), *options).stdout
    assert theirs.startswith(PROMPT + ANSWER)


def test_dpo_prefers_the_chosen_answer(tmp_path):
    rows = [{"prompt": PROMPT, "chosen": ANSWER, "rejected": " coal."}]
    first, *_, last = losses(train("DPO", rows, tmp_path, 4))
    assert first == pytest.approx(0.6931, abs=1e-3)
    assert last < 0.3


def test_grpo_runs(tmp_path):
    def reward(completions, **_):
        return [float(sum(text.encode())) for text in completions]

    config = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    trainer = train("GRPO", [{"prompt": PROMPT}], tmp_path, 2, config, reward_funcs=reward)
    assert torch.tensor(losses(trainer)).isfinite().all()
