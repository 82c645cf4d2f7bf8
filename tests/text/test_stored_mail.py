"""The reader of mail has changed since 0.1.0, and what that release charged must not be charged again."""

import json

from mixmin.cli import main
from tests.text.tiny import mail, write_lines, write_run

QUOTE = "\n\nOd: Bob\nWysłano: wtorek\nDo: Ann\nTemat: Herbata\n\nTheirs"


def test_a_folder_that_the_first_release_began_reads_mail_as_it_did(tmp_path, capsys):
    messages = [{"text": f"From: {row['user']}@example.org\n\n{row['text']}{QUOTE}"} for row in mail(40)]
    write_lines(tmp_path / "raw.jsonl", messages)
    raw = {"path": "raw.jsonl", "preset": "mail", "unit": "sender"}
    config = write_run(
        tmp_path,
        private=raw | {"name": "mail", "num_units": 40},
        pretrain={"steps": 1},
        finetune={"steps": 1},
    )
    run = ["run", "--config", str(config)]
    assert main([*run, "--private.mail_reader", "legacy"]) == 0
    assert main(run) == 3

    file = tmp_path / "run/private/run.json"
    state = json.loads(file.read_text())
    del state["version"]
    file.write_text(json.dumps(state))
    capsys.readouterr()
    assert main(run) == 0
    assert "leaves more quoted text in" in capsys.readouterr().err
    assert json.loads(file.read_text())["last_charge"] == state["last_charge"]
    assert main([*run, "--private.mail_reader", "current"]) == 3
