"""What `mixmin check` tries and prints. It writes nothing to the ledger."""

from __future__ import annotations

from mixmin.commands.terminal import print_table
from mixmin.config.schema import Config
from mixmin.privacy.plan import FINETUNE, Plan, run_epsilon
from mixmin.privacy.split import Partition
from mixmin.privacy.statement import membership_risk, round_up
from mixmin.progress import duration, log
from mixmin.runs.release import planned_statement
from mixmin.runs.run import Run, open_run
from mixmin.runs.stage import check_before_run
from mixmin.runs.status import Status, stages_of, statuses
from mixmin.runs.trial import try_later_stages

_NAMED = 8


def preflight(config: Config) -> None:
    with open_run(config) as run:
        config, plan, task, _ = run.config, run.plan, run.task, run.initial
        records, sources = run.private_data.records, task.sources
        found = statuses(run, stages_of(run))
        check_before_run(run, found)
        obstacle = try_later_stages(run).obstacle

        print("The config and the data are valid.")
        print(f"\n{len(sources.names)} public sources: {_some(sources.names) or 'finetune gets all of ε'}")
        print("\nPartitions")
        _print_partitions(config, plan)
        print("\nMechanisms")
        _print_mechanisms(config, plan)
        statement = run.ranks.from_leader(lambda: planned_statement(run))
        print(f"\nThe result will be {statement.headline()}")
        if config.not_private_because is None:
            print(membership_risk(statement.trade_off))
        _print_status(run, plan, found)
        if share := run.automatic_share:
            whole = "the units" if config.privacy.composition == "parallel" else "μ²"
            print(f"\nsplit.weights: auto gives the weights {share:.0%} of {whole}.")
        print(
            f"\nEach unit takes a pass of its own, which is slower, because {obstacle}."
            if obstacle
            else "\nEvery trained parameter has a fast clipping rule."
        )
        num_records = {FINETUNE: 0.0} | {one.name: len(records) * one.interval.share for one in plan.queries}
        seconds = {
            stage: time
            for stage, time in task.estimate_seconds(num_records).items()
            if stage in ("pretrain", *plan.stages)
        }
        print(
            "Rough time, with empty caches: "
            + ", ".join(f"{stage} {duration(time)}" for stage, time in seconds.items())
        )


def _print_partitions(config: Config, plan: Plan) -> None:
    names: list[Partition] = [*dict.fromkeys(query.partition for query in plan.queries), "validation", "test"]
    shares = {name: plan.split[name].share for name in names if plan.split[name].share > 1e-12}
    declared = config.private.num_units
    rows = [
        (name, f"{share:.0%}", f"about {share * declared:,.0f}" if declared else "")
        for name, share in shares.items()
    ]
    fixed = [("test", "fixed", "")] if config.private.test else []
    print_table(("Partition", "Share", "Units" if declared else ""), [*rows, *fixed])


def _print_mechanisms(config: Config, plan: Plan) -> None:
    rows = [
        (
            query.name,
            query.partition,
            f"{one.noise_multiplier:.4g}",
            f"{one.sample_rate:g}",
            one.steps,
            f"{round_up(run_epsilon([query], config.privacy.delta)):g}",
        )
        for query in plan.queries
        for one in [query.mechanism]
    ]
    print_table(("Mechanism", "Partition", "Noise", "Sample rate", "Steps", "ε alone"), rows)


def _print_status(run: Run, plan: Plan, found: dict[str, Status]) -> None:
    for name, status in found.items():
        if status.state == "outdated":
            log.warning(
                "%s, or add --rerun to run %s again, which the total below assumes", status.reason, name
            )
    if charged := [name for name, status in found.items() if status.is_paid]:
        print(f"This run has been charged for {' and '.join(charged)}.")
    if run.config.not_private_because:
        return
    owed = [query for stage, queries in plan.stages.items() if stage not in charged for query in queries]
    total = run.ranks.from_leader(lambda: run.account.ledger.quote(run.account.data_set, run.plan_name, owed))
    print(
        f"After it, all runs on {run.config.private.name!r} will total ε = {round_up(total.epsilon):g} at "
        f"δ = {total.delta:g}."
    )


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
