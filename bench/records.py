"""Files with one JSON object on each line: workloads and results."""

import json
import re
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read_records(path: Path) -> list[Record]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read '{path}': {error}") from None
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            raise SystemExit(f"{path}:{number}: not JSON: {error}") from None
        if not isinstance(record, dict) or "id" not in record:
            raise SystemExit(f'{path}:{number}: expected an object with an "id"')
        records.append(record)
    return records


def read_workloads(path: Path, only: str) -> list[Record]:
    """Those whose id or group matches, as for `tessera bench --only`."""
    try:
        pattern = re.compile(only)
    except re.error as error:
        raise SystemExit(f"--only '{only}' is not a regular expression: {error}") from None
    chosen = [
        workload
        for workload in read_records(path)
        if pattern.search(workload["id"]) or pattern.search(workload.get("group") or workload["id"])
    ]
    if not chosen:
        raise SystemExit(f"'{path}' holds no workload that matches '{only}'")
    return chosen


def print_record(record: Record) -> None:
    print(json.dumps(record, separators=(",", ":")), flush=True)
