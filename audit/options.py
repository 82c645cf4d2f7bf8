"""The games, and how hard each is played."""

from __future__ import annotations

from dataclasses import dataclass

from mixmin.errors import InputError

GAMES = {
    "weights": "attack learn_weights, in many runs with and without a canary",
    "finetune": "attack finetune, with many canaries in one run",
    "pipeline": "attack both stages and the split together, on a small made-up model",
}
OWN_LOOP_GAMES = {
    "loop": "attack mixmin.DPSGD, on made-up data and without a config",
    "trainer": "attack mixmin.PrivateTrainer in the same way",
    "update": "attack monthly updates with canaries that come back, on made-up data and without a config",
    "columns": "attack the step that finds a table's ranges and categories, in the same way",
}


@dataclass(frozen=True)
class Options:
    """`python -m audit GAME --help` says what each means."""

    runs: int = 1000
    each_step: bool = False
    gradient_canaries: int = 20_000
    input_canaries: int = 500
    background: int = 400
    stand_in: str | None = None
    confidence: float = 0.95

    def __post_init__(self) -> None:
        for name, least in {"runs": 1, "background": 1, "gradient_canaries": 0, "input_canaries": 0}.items():
            if not (value := getattr(self, name)) >= least:
                raise InputError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
        if not self.gradient_canaries + self.input_canaries:
            raise InputError("--gradient-canaries and --input-canaries cannot both be 0")
        if not 0.5 <= self.confidence <= 0.999999:
            raise InputError(f"--confidence must be from 0.5 to 0.999999, not {self.confidence}")
