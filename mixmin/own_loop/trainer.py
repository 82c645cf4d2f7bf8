"""A transformers Trainer whose steps are those of `DPSGD`."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import Trainer, TrainingArguments
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import TrainOutput

from mixmin.errors import InputError, PrivacyRefusal
from mixmin.own_loop.checks import require_trainable
from mixmin.own_loop.collated import AnyLoss
from mixmin.own_loop.dp_sgd import DPSGD
from mixmin.own_loop.length import rate_of, steps_of
from mixmin.own_loop.refusals import METHODS, refuse_arguments, refuse_parts
from mixmin.own_loop.sequences import RecordLoss, RoundedUp
from mixmin.progress import log, quietly
from mixmin.runs.folder import STATEMENT
from mixmin.runs.in_memory import note_training
from mixmin.runs.lineage import LINEAGE, read_lineage, write_lineage
from mixmin.storage import write_json
from mixmin.training.ranks import Ranks

_PUBLIC_LOGS = frozenset(["epsilon", "learning_rate", "train_runtime", "epoch", "step"])


class PrivateTrainer(Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that trains the model's own loss on each record, with or without peft.

    Guarantee: that of `DPSGD`, for the folder that `save_model` writes and for the training logs, apart from
    times. Metrics on `eval_dataset` have no noise. A checkpoint holds them, and so does the folder beside
    `output_dir` to which `save_metrics` and `save_state` write.

    It takes the Trainer's arguments and, with the same meaning, those of `DPSGD` below. The rest come from
    `args`: `max_steps` (or else `num_train_epochs / sample_rate`) is the number of steps, `max_grad_norm` the
    clip norm, and `per_device_train_batch_size` the physical batch size.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        epsilon: float,
        delta: float,
        name: str,
        sample_rate: float | None = None,
        batch_size: int | None = None,
        units: Any = ...,
        num_units: int | None = None,
        loss: AnyLoss | None = None,
        ledger: str | os.PathLike[str] | None = None,
        lifetime_epsilon: float | None = None,
        max_records_per_unit: int | None = None,
        rerun: bool = False,
        **named: Any,
    ) -> None:
        args = args or TrainingArguments()
        refuse_arguments(args)
        sample_rate = rate_of(sample_rate, batch_size, num_units)
        super().__init__(model, args, *others, **named)
        refuse_parts(self, PrivateTrainer)
        self._loss = loss or RecordLoss(args.label_smoothing_factor)
        self._sample_rate, self._rerun = sample_rate, rerun
        self._privacy: dict[str, Any] = {
            "epsilon": epsilon,
            "delta": delta,
            "name": name,
            "units": units,
            "num_units": num_units,
            "ledger": ledger,
            "lifetime_epsilon": lifetime_epsilon,
            "max_records_per_unit": max_records_per_unit,
        }
        self._training: DPSGD | None = None

    def statement(self) -> dict[str, Any]:
        """The guarantee, in the form of privacy.json."""
        return self._begun().statement()

    def train(self, *arguments: Any, **named: Any) -> Any:
        """As `Trainer.train`. Steps that were taken after the last checkpoint stay spent, and are skipped."""
        refuse_arguments(self.args)
        refuse_parts(self, PrivateTrainer)
        if self._training is not None and self._training.steps_taken == self.state.max_steps:
            raise PrivacyRefusal(
                f"all {self.state.max_steps} steps of this trainer's budget have been taken. To train "
                "further, under a new charge, make a new PrivateTrainer"
            )
        return super().train(*arguments, **named)

    def hyperparameter_search(self, *arguments: Any, **named: Any) -> NoReturn:
        raise PrivacyRefusal(f"hyperparameter_search: {METHODS['hyperparameter_search']}")

    def push_to_hub(self, *arguments: Any, **named: Any) -> NoReturn:
        raise PrivacyRefusal(f"push_to_hub: {METHODS['push_to_hub']}")

    def create_model_card(self, *arguments: Any, **named: Any) -> NoReturn:
        raise PrivacyRefusal(f"create_model_card: {METHODS['create_model_card']}")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the weights, the model's config, the tokenizer, privacy.json and lineage.json."""
        origin, folder = self._begun()._account.origin, Path(output_dir or self.args.output_dir)

        def is_covered(checkpoint: Path) -> bool:
            is_own = (checkpoint / LINEAGE).exists() and read_lineage(checkpoint / LINEAGE)[0] == origin
            return is_own and not self._has_exact_metrics

        uncovered = [one for one in folder.glob("checkpoint-*") if not is_covered(one)]
        if not _internal_call:
            logs = ("*_results.json", "trainer_state.json", *["runs"] * self._has_exact_metrics)
            uncovered += [one for pattern in logs for one in folder.glob(pattern)]
        if uncovered:
            raise PrivacyRefusal(
                f"the statement would not cover {uncovered[0]}, which is of another training or holds "
                "metrics without noise; give save_model a folder of its own"
            )
        super().save_model(output_dir, _internal_call)

    def save_metrics(self, *arguments: Any, **named: Any) -> None:
        """As `Trainer.save_metrics`, into OUTPUT_DIR-private."""
        with self._privately():
            super().save_metrics(*arguments, **named)

    def save_state(self) -> None:
        """As `Trainer.save_state`, into OUTPUT_DIR-private."""
        with self._privately():
            super().save_state()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The lineage comes first, so that no weights are loaded without it."""
        note_training(self.model, {}, read_lineage(Path(resume_from_checkpoint) / LINEAGE))
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _inner_training_loop(
        self,
        batch_size: int,
        args: Any,
        resume_from_checkpoint: str | None,
        trial: Any,
        ignore_keys_for_eval: Any,
    ) -> Any:
        """All of the Trainer's loop is replaced, so that nothing but `DPSGD` reads the training data."""
        max_steps = (
            args.max_steps if args.max_steps > 0 else steps_of(None, args.num_train_epochs, self._sample_rate)
        )
        training = self._new_training(max_steps, resume_from_checkpoint)
        self._init_training_state(
            max_steps, max_steps, math.ceil(max_steps * self._sample_rate), resume_from_checkpoint, trial
        )
        self._prepare_optimizer(training, resume_from_checkpoint)
        self._training, started = training, time.monotonic()
        self._tell("on_train_begin")
        if args.eval_on_start:
            self._evaluate(trial, ignore_keys_for_eval, skip_scheduler=True)
        with closing(training.__iter__()) as steps:
            while training.steps_taken < max_steps and not self.control.should_training_stop:
                self._take_epoch(steps, ignore_keys_for_eval)
            self._set_optimizer_mode("eval")
        metrics = {"train_runtime": round(time.monotonic() - started, 2), "epsilon": self._epsilon()}
        self.log(dict(metrics))
        self._tell("on_train_end")
        self.is_in_train = False
        return TrainOutput(self.state.global_step, math.nan, metrics)

    def _new_training(self, steps: int, checkpoint: str | None) -> DPSGD:
        if self.train_dataset is None:
            raise InputError("training needs a train_dataset")
        if (
            self._training is None
            and not checkpoint
            and self.optimizer is not None
            and _has_stepped(self.optimizer)
        ):
            raise PrivacyRefusal("the optimizer remembers gradients of an earlier training; pass a new one")
        ranks = Ranks.on(self.args.device)
        if ranks.size > 1:  # As DistributedDataParallel does, since a new head is drawn on each rank.
            for parameter in self.model.parameters():
                ranks.sum(parameter.data if ranks.leads else parameter.data.zero_())
        saved = read_lineage(Path(checkpoint) / LINEAGE) if checkpoint else ()
        config = getattr(self.model, "config", None)
        collate = self._get_collator_with_removed_columns(self.data_collator, "training")
        if getattr(self.processing_class, "padding_side", "right") == "right":
            pad_token_id = getattr(config, "pad_token_id", None) or 0
            longest = getattr(config, "max_position_embeddings", None)
            collate = RoundedUp(collate, pad_token_id, longest, getattr(config, "is_encoder_decoder", False))
        require_trainable(self.model)
        self._set_training_mode()
        training = DPSGD(
            self.model,
            self._loss,
            self.train_dataset,
            steps=steps,
            sample_rate=self._sample_rate,
            clip_norm=self.args.max_grad_norm,
            physical_batch_size=self.args.per_device_train_batch_size,
            precision="bf16" if self.args.bf16 or self.accelerator.mixed_precision == "bf16" else "fp32",
            collate_fn=collate,
            num_workers=self.args.dataloader_num_workers,
            rerun=self._rerun and self._training is None and not checkpoint,
            **self._privacy,
        )
        if isinstance(self._loss, RecordLoss) and self._loss.settled:
            self.model.config.update(self._loss.settled)
        if saved and training._account.origin != saved[0]:
            raise PrivacyRefusal(
                f"the ledger has no steps left for {checkpoint} under these settings. To train further, "
                "under a new charge, load its model with from_pretrained and leave out resume_from_checkpoint"
            )
        return training

    def _prepare_optimizer(self, training: DPSGD, checkpoint: str | None) -> None:
        self.create_optimizer_and_scheduler(self.state.max_steps)
        self._load_optimizer_and_scheduler(checkpoint)
        self.state.global_step = training.steps_taken
        self.state.epoch = training.steps_taken * self._sample_rate
        with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
            for _ in range(self.lr_scheduler.last_epoch, training.steps_taken):
                self.lr_scheduler.step()
        self.callback_handler.optimizer, self.callback_handler.lr_scheduler = (
            self.optimizer,
            self.lr_scheduler,
        )

    def _take_epoch(self, steps: Iterator[int], ignore_keys_for_eval: Any) -> None:
        """An epoch is as many steps as take each unit once on average."""
        state, epoch = self.state, math.floor(self.state.epoch)
        self._tell("on_epoch_begin")
        while state.global_step < state.max_steps and state.epoch < epoch + 1:
            self._tell("on_step_begin")
            self._set_training_mode()
            self._set_optimizer_mode("train")
            with quietly():  # The Trainer shows the progress.
                state.global_step = next(steps) + 1
            self._tell("on_pre_optimizer_step")
            self.optimizer.step()
            self._tell("on_optimizer_step")
            learning_rate = self._get_learning_rate()
            self.lr_scheduler.step()
            self.model.zero_grad()
            state.epoch = round(state.global_step * self._sample_rate, 9)
            self._tell("on_step_end")
            self._log_evaluate_save(learning_rate, ignore_keys_for_eval)
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
        self._tell("on_epoch_end")
        self._log_evaluate_save(self._get_learning_rate(), ignore_keys_for_eval)

    def _log_evaluate_save(self, learning_rate: float, ignore_keys_for_eval: Any) -> None:
        if self.control.should_log:
            self.log({"epsilon": self._epsilon(), "learning_rate": learning_rate})
        if self.control.should_evaluate:
            self._evaluate(None, ignore_keys_for_eval, skip_scheduler=True)
        if self.control.should_save:
            self._set_optimizer_mode("eval")
            self._save_checkpoint(self.model, None)
            self._tell("on_save")

    def _set_training_mode(self) -> None:
        """BatchNorm keeps its statistics, as it did when the model was checked."""
        for layer in self.model.train().modules():
            if isinstance(layer, _BatchNorm):
                layer.eval()

    def _set_optimizer_mode(self, mode: str) -> None:
        """A schedule-free optimizer puts other weights into the model for each."""
        if callable(switch := getattr(self.optimizer, mode, None)):
            switch()

    @property
    def _has_exact_metrics(self) -> bool:
        return self.eval_dataset is not None or any(
            entry.keys() - _PUBLIC_LOGS for entry in self.state.log_history
        )

    @contextmanager
    def _privately(self) -> Iterator[None]:
        """`output_dir` is also where `save_model` states its guarantee."""
        usual = self.args.output_dir
        (folder := Path(f"{Path(usual).absolute()}-private")).mkdir(mode=0o700, parents=True, exist_ok=True)
        log.info("Metrics have no noise, so they go to %s.", folder)
        self.args.output_dir = str(folder)
        try:
            yield
        finally:
            self.args.output_dir = usual

    def _epsilon(self) -> float:
        """As in the statement, with what the model had cost the same data before."""
        return self._begun()._account.earlier_epsilon + self._begun().epsilon_spent()

    def _tell(self, event: str) -> None:
        self.control: Any = getattr(self.callback_handler, event)(self.args, self.state, self.control)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """What `save_model` writes, also into a checkpoint."""
        training, folder = self._begun(), Path(output_dir or self.args.output_dir)
        if not self.args.should_save:
            return
        statement = training.statement()
        # Until all is written, an empty lineage marks the folder as damaged, and nothing is stated of it.
        write_lineage(folder, ())
        (folder / STATEMENT).unlink(missing_ok=True)
        super()._save(str(folder), state_dict)
        (folder / TRAINING_ARGS_NAME).unlink()
        if not (folder.name.startswith("checkpoint-") and self._has_exact_metrics):
            write_json(folder / STATEMENT, statement)
        write_lineage(folder, training._account.lineage())
        training._account.note_weights()

    def _begun(self) -> DPSGD:
        if self._training is None or self._training._account.origin is None:
            raise InputError("nothing has been trained yet; call train() first")
        return self._training


def _has_stepped(optimizer: torch.optim.Optimizer) -> bool:
    """Adagrad has a state from the start, with a step of 0."""
    return any(state and state.get("step", 1) for state in optimizer.state.values())
