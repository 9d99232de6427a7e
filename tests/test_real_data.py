import shutil
import subprocess
import sys
from pathlib import Path


def test_a_skipped_test_of_the_public_data_fails_only_where_the_data_is_present(tmp_path):
    (tests := tmp_path / "checkout" / "tests").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("conftest.py"), tests)
    (tests / "test_it.py").write_text("import pytest\ndef test_it(real_data): pytest.skip('why')")
    line = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", tests]
    assert subprocess.run(line, cwd=tests, capture_output=True).returncode == 0
    (tmp_path / "shared" / "data").mkdir(parents=True)
    done = subprocess.run(line, cwd=tests, capture_output=True, text=True)
    assert done.returncode == 1
    assert "this test skipped: Skipped: why" in done.stdout
