"""A mistake in a path costs no import of torch."""

import subprocess
import sys

from tests.tiny import write_run


def test_a_wrong_path_is_refused_before_the_slow_imports(tmp_path):
    config, cases = (
        write_run(tmp_path),
        [("run", "private"), ("check", "public.corners"), ("pretrain", "public.corners")],
    )
    calls = [
        [name, "--config", str(config), f"--{key}.path", str(tmp_path / "no*.csv")] for name, key in cases
    ]
    code = f"import sys, mixmin.cli; print([*map(mixmin.cli.main, {calls})], 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[2, 2, 2] False"
    assert "private.path" in result.stderr
    assert result.stderr.count("no*.csv does not exist") == 3
