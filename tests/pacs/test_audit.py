import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime

from mmrnet.pacs import audit


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_a_peers_text_stays_in_one_private_line_with_the_time(tmp_path):
    audit.record(tmp_path, "received", caller='A\n{"event": "sent"}', day=date(2024, 3, 1))
    (line,) = lines(tmp_path / "audit.jsonl")
    assert abs(datetime.fromisoformat(line.pop("time")) - datetime.now(UTC)).total_seconds() < 60
    assert line == {"event": "received", "caller": 'A\n{"event": "sent"}', "day": "2024-03-01"}
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


def test_rotation_loses_only_the_oldest_lines_and_bounds_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "MAX_BYTES", 500)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: audit.record(tmp_path, "early", number=number), range(40)))
    found = [line["number"] for file in tmp_path.glob("audit.*") for line in lines(file)]
    assert sorted(found) == list(range(40))

    for number in range(200):
        audit.record(tmp_path, "late", number=number)
    files = sorted(tmp_path.glob("audit.*"), reverse=True)
    kept = [line["number"] for file in files for line in lines(file)]
    assert len(files) == 10
    assert kept == list(range(kept[0], 200))


def test_a_line_that_was_cut_short_does_not_spoil_the_next(tmp_path):
    (tmp_path / "audit.jsonl").write_text('{"time": "20')
    audit.record(tmp_path, "sent")
    assert json.loads((tmp_path / "audit.jsonl").read_text().splitlines()[1])["event"] == "sent"


def test_a_log_that_cannot_be_written_is_a_warning(tmp_path, caplog):
    (tmp_path / "audit.jsonl").mkdir()
    audit.record(tmp_path, "sent")
    assert "misses an event (sent)" in caplog.text
