"""Compares Tessera's result lines with those of its peers, as Markdown tables.

A ratio is the peer's time over Tessera's. Of several results for one row, the last counts.
"""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from chart import draw
from records import Record, read_records, read_workloads


@dataclass
class Row:
    workload: Record
    times: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def peers(self) -> set[str]:
        return self.times.keys() - {"tessera"}

    def ratio(self, peer: str | None = None) -> float:
        """By default against the fastest peer."""
        peers = [peer] if peer else self.peers()
        return min(self.times[each] for each in peers) / self.times["tessera"]


def read_rows(workloads: list[Record], results: list[Path]) -> list[Row]:
    rows = {workload["id"]: Row(workload) for workload in workloads}
    for path in results:
        for result in read_records(path):
            if "peer" not in result or result.keys().isdisjoint({"median_us", "error"}):
                raise SystemExit(f"'{path}' does not hold results: '{result['id']}' has no time")
            if row := rows.get(result["id"]):
                peer = result["peer"]
                row.times.pop(peer, None)
                row.errors.pop(peer, None)
                if "error" in result:
                    row.errors[peer] = result["error"].partition("\n")[0]
                else:
                    row.times[peer] = result["median_us"]
    return list(rows.values())


def grouped(rows: list[Row], keys: Callable[[Record], Iterable[str]]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        for key in keys(row.workload):
            groups.setdefault(key, []).append(row)
    return groups


def mean(rows: list[Row], peer: str | None = None) -> float:
    return geometric_mean(row.ratio(peer) for row in rows if not peer or peer in row.times)


def print_table(heads: list[str], lines: Iterable[list[str]]) -> None:
    print("| " + " | ".join(heads) + " |\n|---|" + "--:|" * (len(heads) - 1))
    for cells in lines:
        print("| " + " | ".join(cells) + " |")
    print()


def print_means(title: str, groups: dict[str, list[Row]], peers: list[str], floor: float) -> None:
    def cells(name: str, rows: list[Row]) -> list[str]:
        means = [
            f"{mean(rows, peer):.2f}x" if any(peer in row.times for row in rows) else ""
            for peer in peers
        ]
        fastest = [f"{mean(rows):.2f}x"] * (len(peers) > 1)
        ratios = [row.ratio() for row in rows]
        below = sum(ratio < floor for ratio in ratios)
        return [name, f"{len(rows):,}", *means, *fastest, f"{min(ratios):.2f}x", str(below)]

    against = [f"Against {peer}" for peer in peers + ["the fastest"] * (len(peers) > 1)]
    heads = [title, "Rows", *against, "Worst row", f"Below {floor:.2f}x"]
    print_table(heads, (cells(name, rows) for name, rows in groups.items()))


def microseconds(time: float | None) -> str:
    return "" if time is None else f"{time:,.{0 if time >= 100 else 1 if time >= 10 else 2}f}"


def print_rows(rows: list[Row], peers: list[str]) -> None:
    runners = ["tessera", *peers]
    print_table(
        ["Workload", *(f"{runner}, µs" for runner in runners), "Ratio"],
        (
            [
                f"`{row.workload['id']}`",
                *(microseconds(row.times.get(runner)) for runner in runners),
                f"{row.ratio():.2f}x",
            ]
            for row in rows
        ),
    )


def print_bandwidths(rows: list[Row], peers: list[str]) -> None:
    """For workloads that give their `bytes`, beside the fastest copy among them."""

    def rate(row: Row, runner: str) -> float:
        return float(row.workload["bytes"]) / row.times[runner] / 1e3

    sized = [row for row in rows if "bytes" in row.workload]
    copies = [
        rate(row, each) for row in sized if row.workload["op"] == "clone" for each in row.times
    ]
    if not copies:
        return
    runners, copy = ["tessera", *peers], max(copies)
    print_table(
        [f"Share of a copy's {copy:,.0f} GB/s", *runners],
        (
            [
                f"`{row.workload['id']}`",
                *(f"{rate(row, each) / copy:.0%}" if each in row.times else "" for each in runners),
            ]
            for row in sized
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--only", default="", help="workloads whose id or group matches")
    parser.add_argument("--worst", type=int, default=20, help="how many ops and rows to list")
    parser.add_argument("--floor", type=float, default=1 / 1.2, help="count the ratios below it")
    parser.add_argument("--svg", type=Path, help="also draw every ratio")
    parser.add_argument("--title", default="Tessera's speed-up", help="of the chart")
    options = parser.parse_args()

    every_row = read_rows(read_workloads(options.workloads, options.only), options.results)
    rows = [row for row in every_row if "tessera" in row.times and row.peers()]
    if rows:
        peers = sorted({peer for row in rows for peer in row.peers()})
        groups = grouped(rows, lambda workload: [workload.get("group", "other")])
        groups = dict(sorted(groups.items(), key=lambda item: -mean(item[1]))) | {"All": rows}
        print_means("Group", groups, peers, options.floor)
        if tags := grouped(rows, lambda workload: workload.get("tags", [])):
            print_means("Kind", dict(sorted(tags.items())), peers, options.floor)
            ops = grouped(rows, lambda workload: [workload["op"]])
            worst_ops = sorted(ops.items(), key=lambda item: mean(item[1]))[: options.worst]
            print_means("Op", dict(worst_ops), peers, options.floor)
        print_rows(sorted(rows, key=Row.ratio)[: options.worst], peers)
        print_bandwidths(rows, peers)
        if options.svg:
            ratios = {name: [row.ratio() for row in group] for name, group in groups.items()}
            options.svg.write_text(draw(options.title, ratios), encoding="utf-8")

    for row in every_row:
        for runner, error in row.errors.items():
            print(f"- `{row.workload['id']}` failed in {runner}: {error}")
    if left_out := len(every_row) - len(rows):
        print(f"Left out for want of Tessera's time or a peer's: {left_out} of {len(every_row)}.")
    if not rows or any("tessera" in row.errors for row in every_row):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
