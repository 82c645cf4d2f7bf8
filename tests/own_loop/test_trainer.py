import copy
import json
import math

import peft
import pytest
import torch
import transformers

import mixmin
from mixmin import InputError, PrivacyRefusal
from tests.own_loop.small import ledger
from tests.own_loop.small_text import USERS, classifier, language_model, new_trainer, texts, tokenizer
from tests.own_loop.test_budget import counts
from tests.privacy.clipping import reference
from tests.second_accountant import epsilon_of_statement

pytestmark = pytest.mark.slow


def for_language():
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return {"data_collator": collator, "train_dataset": texts().remove_columns("label")}


def with_lora(model):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def with_labels(label):
    return {"train_dataset": texts().remove_columns("label").add_column("label", [label] * len(USERS))}


CASES = {
    "classes": lambda: (classifier(), {}),
    "numbers": lambda: (classifier(num_labels=1), with_labels(0.5)),
    "several labels": lambda: (classifier(), with_labels([1.0, 0.0])),
    "language": lambda: (language_model(), for_language()),
    "LoRA": lambda: (with_lora(language_model()), for_language()),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_clips_each_users_mean_of_the_models_own_loss(tmp_path, no_noise, case):
    model, changes = CASES[case]()
    start = copy.deepcopy(model).eval()
    trainer = new_trainer(
        tmp_path, model, optim="sgd", max_steps=1, learning_rate=9, max_grad_norm=0.02, **changes
    )
    trainer.train()

    rows, total = trainer.train_dataset.remove_columns(["text", "user"]), 0
    trained = [parameter for parameter in start.parameters() if parameter.requires_grad]
    for user in set(USERS):
        own = [
            start(**trainer.data_collator([rows[row]])).loss for row, one in enumerate(USERS) if one == user
        ]
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(sum(own) / len(own), trained)])
        total += gradient * min(1, 0.02 / gradient.norm())
    pairs = zip(start.parameters(), model.parameters(), strict=True)
    moved = torch.cat([(old - new).flatten() for old, new in pairs if old.requires_grad])
    assert torch.dist(moved, total) < 1e-3 * total.norm()


def test_it_logs_epsilon_and_saves_a_release(tmp_path):
    trainer = new_trainer(
        tmp_path / "work", sample_rate=0.3, max_steps=-1, num_train_epochs=1.5, logging_steps=2,
        eval_strategy="epoch", eval_dataset=texts(),
    )  # fmt: skip
    with pytest.raises(InputError, match="nothing has been trained"):
        trainer.save_model(tmp_path / "model")
    result = trainer.train()
    logs = [entry for entry in trainer.state.log_history if "eval_loss" not in entry]
    assert {name for entry in logs for name in entry} == {
        "epsilon",
        "learning_rate",
        "epoch",
        "step",
        "train_runtime",
    }
    assert 0 < logs[0]["epsilon"] < logs[1]["epsilon"] < result.metrics["epsilon"] <= 1
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [4, 5]

    trainer.save_model(tmp_path / "model")
    assert {file.name for file in (tmp_path / "model").iterdir()} == {
        *("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
        *("privacy.json", "lineage.json"),
    }
    stated = json.loads((tmp_path / "model" / "privacy.json").read_text())
    assert (stated, stated["unit"]) == (trainer.statement(), "user")
    assert 0.97 <= epsilon_of_statement(stated) <= 1
    with pytest.raises(PrivacyRefusal, match="all 5 steps"):
        trainer.train()

    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    further = new_trainer(
        tmp_path / "further", loaded, name="clinic", train_dataset=texts().select(range(1, len(texts())))
    )
    further.train()
    assert [start["epsilon"] for start in further.statement()["starts_from"]] == [1]


class Crash(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            raise KeyboardInterrupt


@pytest.mark.parametrize("case", ["classes", "LoRA"])
def test_steps_after_the_last_checkpoint_stay_spent(tmp_path, case):
    def trainer(**more):
        model, changes = CASES[case]()
        return new_trainer(
            tmp_path, model, **{"max_steps": 5, "save_steps": 2, "logging_steps": 1} | changes | more
        )

    with pytest.raises(KeyboardInterrupt):
        trainer(callbacks=[Crash()]).train()
    with pytest.raises(PrivacyRefusal, match="no steps left"):
        trainer(max_steps=9).train(resume_from_checkpoint=True)
    resumed = trainer()
    resumed.train(resume_from_checkpoint=True)
    rates = {entry["step"]: entry["learning_rate"] for entry in resumed.state.log_history[:-1]}
    assert rates == pytest.approx({1: 0.01, 2: 0.008, 4: 0.004, 5: 0.002})
    assert (counts(), resumed.statement()["epsilon"]) == ([5], 1)
    with pytest.raises(PrivacyRefusal, match="no steps left"):
        trainer().train(resume_from_checkpoint=True)
    assert counts() == [5]


def test_nothing_of_a_baseline_gets_into_a_private_model(tmp_path):
    model = with_lora(language_model())
    baseline = new_trainer(tmp_path, model, epsilon=math.inf, max_steps=1, **for_language())
    baseline.train()
    with pytest.raises(PrivacyRefusal, match="without privacy"):
        new_trainer(tmp_path, with_lora(model.merge_and_unload()), **for_language()).train()
    with pytest.raises(PrivacyRefusal, match="optimizer remembers"):
        new_trainer(tmp_path, optimizers=(baseline.optimizer, None)).train()

    (tmp_path / "checkpoint-1" / "lineage.json").unlink()
    trainer = new_trainer(tmp_path, max_steps=2)
    with pytest.raises(InputError, match=r"lineage\.json is missing"):
        trainer.train(resume_from_checkpoint=True)
    trainer.train()
    with pytest.raises(PrivacyRefusal, match=r"would not cover .*checkpoint-1"):
        trainer.save_model()
    further = new_trainer(tmp_path / "further", trainer.model, max_steps=1)
    assert further.train().metrics["epsilon"] == pytest.approx(2, abs=0.01)
    further.save_model()


class OwnLoss(mixmin.PrivateTrainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


@pytest.mark.parametrize(
    "changes",
    [
        {"load_best_model_at_end": True, "eval_strategy": "steps"},
        {"train_sampling_strategy": "group_by_length"},
        {"gradient_accumulation_steps": 8},
        {"include_num_input_tokens_seen": "all"},
        {"max_grad_norm": 0},
        {"push_to_hub": True},
        {"skip_memory_metrics": False},
        {"torch_compile": True},
        {"compute_loss_func": print},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_setting_that_would_break_the_guarantee_is_refused_by_name(tmp_path, changes):
    with pytest.raises(PrivacyRefusal, match=next(iter(changes))):
        new_trainer(tmp_path, **changes)


def test_so_is_what_comes_in_by_another_door(tmp_path):
    with pytest.raises(PrivacyRefusal, match="compute_loss"):
        new_trainer(tmp_path, kind=OwnLoss)
    with pytest.raises(PrivacyRefusal, match="eval_dataset is train_dataset"):
        new_trainer(tmp_path, train_dataset=(data := texts()), eval_dataset=data)
    trainer = new_trainer(tmp_path)
    trainer.add_callback(transformers.EarlyStoppingCallback())
    with pytest.raises(PrivacyRefusal, match="EarlyStoppingCallback"):
        trainer.train()
    with pytest.raises(InputError, match="DataCollatorForLanguageModeling"):
        new_trainer(tmp_path, language_model(), train_dataset=texts().remove_columns("label")).train()
    assert not ledger().path.exists()


def moved_by_one_step(tmp_path, model, rows, collator=transformers.default_data_collator, **changes):
    """Without privacy, beside the mean gradient of the model's own loss on each record."""
    start = copy.deepcopy(model).eval()
    settings = {"optim": "sgd", "max_steps": 1, "learning_rate": 1, "epsilon": math.inf} | changes
    new_trainer(
        tmp_path,
        model,
        train_dataset=rows,
        data_collator=collator,
        units=None,
        num_units=len(rows),
        **settings,
    ).train()
    sum(start(**collator([row])).loss / len(rows) for row in rows).backward()
    pairs = [
        (old, new)
        for old, new in zip(start.parameters(), model.parameters(), strict=True)
        if old.grad is not None
    ]
    return torch.cat([(old - new).flatten() for old, new in pairs]), torch.cat(
        [old.grad.flatten() for old, _ in pairs]
    )


SIZES = {
    "vocab_size": 30,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "pad_token_id": 0,
}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}


def built(kind, task, **more):
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{task}").from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | more)
    )


OWN_LOSSES = {
    "router": lambda: built(
        "mixtral", "CausalLM", num_local_experts=3, output_router_logits=True, router_aux_loss_coef=0.5
    ),
    "prompt": lambda: peft.get_peft_model(
        built("llama", "CausalLM"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "tags": lambda: built("bert", "TokenClassification", num_labels=30),
    "T5": lambda: built("t5", "Seq2SeqLM", decoder_start_token_id=0, d_ff=8, d_kv=4),
}
TOKENS = torch.randint(1, 30, (8, 7), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.mark.parametrize("name", OWN_LOSSES)
def test_the_loss_is_the_models_own(tmp_path, name):
    rows = [{"input_ids": ids, "attention_mask": [1] * 7, "labels": ids} for ids in TOKENS]
    moved, expected = moved_by_one_step(tmp_path, OWN_LOSSES[name](), rows)
    assert torch.dist(moved, expected) < 1e-3 * expected.norm()


def test_a_collator_may_pack_its_records(tmp_path):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    moved, expected = moved_by_one_step(
        tmp_path, built("llama", "CausalLM"), [{"input_ids": ids} for ids in TOKENS], collator
    )
    assert torch.dist(moved, expected) < 1e-3 * expected.norm()


@pytest.mark.parametrize("kind", ["bert", "deberta-v2"])
def test_checkpointing_recomputes_each_block_in_the_one_pass(tmp_path, caplog, kind):
    model, calls = built(kind, "SequenceClassification"), []
    rows = [{"input_ids": ids, "attention_mask": [1] * 7, "labels": ids[0] % 2} for ids in TOKENS]
    model.base_model.encoder.layer[0].intermediate.register_forward_pre_hook(lambda *_: calls.append("block"))
    model.classifier.register_forward_pre_hook(lambda *_: calls.append("head"))
    new_trainer(
        tmp_path, model, train_dataset=rows, units=None, max_steps=1, gradient_checkpointing=True
    ).train()
    assert calls[-3:] == ["block", "head", "block"]
    assert "pass of their own" not in caplog.text


def test_bf16_passes_are_padded_from_the_first_step(tmp_path):
    model, seen = classifier(), set()
    trainer = new_trainer(tmp_path, model, bf16=True, per_device_train_batch_size=32, sample_rate=0.5)
    with reference.forward_passes(model) as passes:
        model.classifier.register_forward_hook(lambda *call: seen.add((passes[-1], call[2].dtype)))
        trainer.train()
    assert {size for size, dtype in seen if dtype == torch.bfloat16} == {32}


def test_a_schedule_free_optimizer_is_told_when_it_trains(tmp_path):
    class Switching(torch.optim.SGD):
        def train(self):
            modes.append("train")

        def eval(self):
            modes.append("eval")

    modes, model = [], classifier()
    new_trainer(tmp_path, model, optimizers=(Switching(model.parameters()), None), max_steps=1).train()
    assert (modes[0], modes[-1]) == ("train", "eval")


def test_exact_metrics_never_lie_beside_a_statement(tmp_path):
    trainer = new_trainer(out := tmp_path / "out", eval_dataset=texts(), save_strategy="no")
    trainer.train()
    trainer.save_model()
    trainer.save_metrics("eval", trainer.evaluate())
    trainer.save_state()
    assert not [file for file in out.glob("*.json") if "eval_loss" in file.read_text()]
    assert "eval_loss" in (tmp_path / "out-private/eval_results.json").read_text()
    (out / "all_results.json").touch()
    with pytest.raises(PrivacyRefusal, match=r"would not cover .*all_results"):
        trainer.save_model()
