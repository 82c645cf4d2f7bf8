import argparse
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from mixmin.commands.options import add_model, model_folder, parse_with_optional_config
from mixmin.config import Config
from mixmin.config.data import Data
from mixmin.config.names import DESCRIPTION
from mixmin.config.sections import Compute
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.progress import log
from mixmin.runs.folder import STATEMENT
from mixmin.storage import read_json, replacing, write_json

_WITHOUT_PROMPTS = 10
_MOST_TEXTS, _MOST_BEAMS = 10**8, 64


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add_model(parser)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="a new JSONL file; the model's statement and lineage go beside it",
    )
    add("--num", type=_within(int, 1, _MOST_TEXTS), help="texts in all (default: 10), or for each prompt (1)")
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="public prompts: lines, or a table's `prompt` or `messages`",
    )
    add("--temperature", type=_within(float, 0, 100), default=1.0, help="0 is greedy (default: 1)")
    add("--top-p", type=_within(float, 1e-6, 1), default=1.0, help="draw from this much of the likeliest (1)")
    add("--num-beams", type=_within(int, 1, _MOST_BEAMS), default=1, help="of a beam search (default: 1)")
    add(
        "--max-tokens",
        type=_within(int, 1, math.inf),
        default=256,
        help="new tokens in a text (default: 256)",
    )
    add("--seed", type=int, default=0, help="the same seed gives the same texts (default: 0)")
    config, options = parse_with_optional_config(parser, argv)
    folder, out = model_folder(options.model, config), options.out.absolute()
    _check(folder, out, options.prompts, config)
    from mixmin.data.documents import Document
    from mixmin.data.documents.prompts import as_columns, read_prompts
    from mixmin.runs.lineage import LINEAGE, as_entry, stated_lineage
    from mixmin.tasks.modalities.text.models import load_model
    from mixmin.tasks.objectives.next_token.generate import Sampling, continuations
    from mixmin.training.ranks import Ranks

    lineage = stated_lineage(folder / LINEAGE, folder / STATEMENT)
    origin = {STATEMENT: read_json(folder / STATEMENT), LINEAGE: {"format": 1} | as_entry(lineage)}
    given = read_prompts(options.prompts) if options.prompts else [Document("")]
    num = options.num or (1 if options.prompts else _WITHOUT_PROMPTS)
    if num * len(given) > _MOST_TEXTS:
        raise InputError(f"--num: one file takes at most {_MOST_TEXTS:,} texts")
    prompts = [prompt for prompt in given for _ in range(num)]
    compute = config.compute if config else Compute()
    if not (ranks := Ranks.join(compute)).leads:
        return
    model = load_model(folder).to(ranks.device)
    sampling = Sampling(
        options.temperature,
        options.top_p,
        options.max_tokens,
        options.seed,
        compute.physical_batch_size,
        num_beams=options.num_beams,
    )
    texts = zip(prompts, continuations(model, prompts, sampling), strict=True)
    _write(out, (as_columns(prompt) | {"text": text} for prompt, text in texts), origin)
    log.info(
        "Wrote %s texts to %s, and the model's statement and lineage beside it.", f"{len(prompts):,}", out
    )


def _check(folder: Path, out: Path, prompts: Path | None, config: Config | None) -> None:
    from mixmin.data.apart import file_in_common

    description = read_json(folder / DESCRIPTION)
    if description["task"] != "causal_lm":
        raise InputError(
            f"{folder} is a {description['task']} model, and writes no text; use `mixmin predict`"
        )
    if not (folder / STATEMENT).exists():
        raise InputError(f"{folder} has no {STATEMENT}, so nothing could be stated of its texts")
    if description.get("chat") and prompts is None:
        raise InputError("this model has learned to answer, so it needs --prompts")
    if out.exists():
        raise InputError(f"--out: {out} exists already; give another name")
    if out.resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"--out: a further file in {folder} would make it another model; choose another place"
        )
    if config and prompts and (shared := file_in_common(config.private, Data(path=str(prompts.absolute())))):
        raise PrivacyRefusal(
            f"--prompts: {shared} is private data. Prompts are copied to the output, which the statement "
            "would then not cover; give public ones"
        )


def _write(out: Path, rows: Iterable[dict[str, object]], origin: dict[str, dict[str, object]]) -> None:
    """The files of `origin` come first, so the texts never stand beside none, or an earlier model's."""
    from mixmin.runs.generated import beside

    with replacing(out) as partial:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        for name, content in origin.items():
            write_json(beside(out, name), content)


def _within(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:g} to {high:g}, not {text}")
        return value

    return number
