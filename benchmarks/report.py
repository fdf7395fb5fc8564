"""Turns benchmarks/results into a full report, and into the part that docs/performance.md shows."""

import json
import re
import statistics
from dataclasses import dataclass
from itertools import groupby

from benchmarks.provenance import RESULTS

DOCS = RESULTS.parents[1] / "docs"
PAGE = DOCS / "performance.md"
# A table whose name starts so is shown as a grid. Its cases are labelled "line: column".
GRID = "Grid of "
# The peer of a row that cliffs.py or growth.py made.
PREDICTED = "predicted"
FAMILIES = (
    "models",
    "decoder",
    "moe",
    "speculation",
    "tuning",
    "other_libraries",
    "sampling",
    "attention",
    "linear_attention",
    "gguf",
    "gguf_backward",
    "matmul",
    "training",
    "elementwise",
    "host",
)
PATHS = {"hopper": "Hopper", "portable": "portable", "cpu": "CPU"}
# How the names of the tables that the page shows begin.
HEADLINES = (
    "Llama 3",
    "The engine",
    "Qwen",
    "gpt-oss",
    "Gemma",
    "Experts that",
    "A layer",
    "Drafts",
    "Tuning",
    "Through",
    "Microseconds to",
    "Microseconds of processor",
    "top-p 0.9 from",
    "Decode",
    "Causal",
    "gated_delta_rule",
    "gguf_linear, bf",
    "gguf_linear_backward",
    "float32, square",
)
# The page lists a table under its losses if opkiln has less than this share of a peer's speed.
LOSS_THAT_MATTERS = 0.85
# The text between these comments is generated.
SECTION = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


@dataclass(frozen=True)
class Row:
    table: str
    label: str
    bytes: int
    flops: int
    microseconds: dict[str, float]
    stated: dict[str, float]
    tokens: int = 0
    """Of a whole model's step. `bytes` is then the memory beyond the file and the cache."""

    def peers(self) -> dict[str, float]:
        times = {name: time for name, time in self.microseconds.items() if "opkiln" not in name}
        return times | {f"{n} (stated)": time for n, time in self.stated.items() if n not in times}


@dataclass(frozen=True)
class Run:
    rows: list[Row]
    caption: str


def load(family: str, path: str) -> Run | None:
    file = RESULTS / f"{family}.{path}.json"
    if not file.exists():
        return None
    record = json.loads(file.read_text())
    caption = "{hardware}; torch {torch}; commit {commit}; {date}.".format(**record)
    return Run([Row(**case) for case in record["cases"]], caption)


def _time(microseconds: float) -> str:
    return f"{microseconds:.1f}" if microseconds < 1000 else f"{microseconds:,.0f}"


def _cells(row: Row, portable: Row | None) -> dict[str, str]:
    ours = row.microseconds["opkiln"]
    peers = row.peers()

    def show(microseconds: float) -> str:
        return f"{row.tokens * 1e6 / microseconds:,.0f}" if row.tokens else _time(microseconds)

    cells = {"Case": row.label, "opkiln": show(ours)}
    if portable:
        cells["opkiln, portable"] = show(portable.microseconds["opkiln"])
    cells |= {name: show(time) for name, time in row.microseconds.items() if "opkiln " in name}
    cells |= {name: show(time) for name, time in peers.items()}
    if peers:
        cells["Against the best peer"] = f"{min(peers.values()) / ours:.2f}x"
    if row.tokens:
        return cells | (
            {"MB beyond file and cache": f"{row.bytes / 1e6:,.0f}"} if row.bytes else {}
        )
    if row.flops:
        return cells | {"TFLOP/s": f"{row.flops / ours / 1e6:.1f}"}
    return cells | ({"GB/s": f"{row.bytes / ours / 1e3:,.0f}"} if row.bytes else {})


def _grid(rows: list[Row], others: dict[tuple[str, str], Row]) -> list[dict[str, str]]:
    lines: dict[str, dict[str, str]] = {}
    for row in rows:
        line, column = row.label.split(": ")
        runs = filter(None, [row, others.get((row.table, row.label))])
        cell = " / ".join(_time(run.microseconds["opkiln"]) for run in runs)
        peer = f" ({_time(row.microseconds['dense'])})" if "dense" in row.microseconds else ""
        lines.setdefault(line, {"Case": line})[column] = cell + peer
    return list(lines.values())


def _markdown(cells: list[dict[str, str]], rule: str = "|--:") -> list[str]:
    columns = list(dict.fromkeys(column for row in cells for column in row))
    head = ["", f"| {' | '.join(columns)} |", "|---" + rule * (len(columns) - 1) + "|"]
    return head + [f"| {' | '.join(row.get(name, '') for name in columns)} |" for row in cells]


def _tables(run: Run, portable: Run | None = None) -> list[str]:
    others = {(row.table, row.label): row for row in portable.rows} if portable else {}
    lines = ["", run.caption]
    if portable and portable.caption != run.caption:
        lines[-1] += f" Portable: {portable.caption}"
    for table, rows in groupby(run.rows, lambda row: row.table):
        if table.startswith(GRID):
            cells = _grid(list(rows), others)
            table += ": opkiln / portable (dense)" if others else ": opkiln (dense)"
        else:
            cells = [_cells(row, others.get((table, row.label))) for row in rows]
        lines += ["", f"**{table}**", *_markdown(cells)]
    return lines


def _float32_sweep(name: str, run: Run) -> list[str]:
    speedups = {
        row.label: row.microseconds["cuBLAS"] / row.microseconds["opkiln"]
        for row in run.rows
        if row.table.startswith("float32")
    }
    mean = statistics.geometric_mean(speedups.values())
    return [
        "",
        f"On the {name} path, the geometric mean over {len(speedups)} float32 shapes is {mean:.2f}x"
        f" cuBLAS, and the worst is {min(speedups.values()):.2f}x.",
    ]


def _worst_cases(family: str) -> list[str]:
    """Of each table, by how far it is above its prediction."""

    def excess(row: Row) -> float:
        return row.microseconds["opkiln"] / row.microseconds[PREDICTED]

    runs = {name: run for path, name in PATHS.items() if (run := load(family, path))}
    cells = []
    for name, run in runs.items():
        for table, group in groupby(run.rows, lambda row: row.table):
            rows = list(group)
            worst = max(rows, key=excess)
            cells.append(
                {
                    "Operators": f"{table}, {name}",
                    "Series": str(len(rows)),
                    "Over 1.5x": str(sum(excess(row) > 1.5 for row in rows)),
                    "Worst": f"{excess(worst):.2f}x",
                    "Where": worst.label,
                }
            )
    return ["", runs["Hopper"].caption, *_markdown(cells, "|---")] if runs else []


def _losses(path: str, limit: float) -> dict[tuple[str, str], list[tuple[float, str]]]:
    """For each table and peer, the cases with under `limit` of its speed, the worst first."""
    behind: dict[tuple[str, str], list[tuple[float, str]]] = {}
    for row in (row for family in FAMILIES if (run := load(family, path)) for row in run.rows):
        for peer, time in row.peers().items():
            if (share := time / row.microseconds["opkiln"]) < limit:
                behind.setdefault((row.table, peer), []).append((share, row.label))
    return {key: sorted(cases) for key, cases in behind.items()}


def _loss_table(paths: list[str], limit: float, shown: int | None) -> list[str]:
    return _markdown(
        [
            {
                "Path": PATHS[path],
                "Table": table.removeprefix(GRID),
                "Peer": peer,
                "Cases": str(len(cases)),
                "Worst": "; ".join(f"{label} ({share:.2f})" for share, label in cases[:shown]),
            }
            for path in paths
            for (table, peer), cases in _losses(path, limit).items()
        ],
        "|---",
    )


def _family_report(family: str) -> list[str]:
    if family in ("cliffs", "growth"):
        return _worst_cases(family)
    hopper, portable, cpu = (load(family, path) for path in ("hopper", "portable", "cpu"))
    lines = []
    for name, run in (("Hopper", hopper), ("portable", portable)):
        if run and family == "matmul":
            lines += _float32_sweep(name, run)
    if gpu := hopper or portable:
        lines += ["", "### GPU", *_tables(gpu, portable if hopper else None)]
    if cpu:
        lines += ["", "### CPU", *_tables(cpu)]
    return lines


def full_report(families: list[str]) -> str:
    """Every table of these families. With none named, of all, and then every loss of over 2%."""
    lines = []
    for family in families or (*FAMILIES, "cliffs", "growth"):
        lines += ["", f"## {family}", *_family_report(family)]
    if not families:
        lines += ["", "## losses", *_loss_table(list(PATHS), 0.98, shown=None)]
    return "\n".join(lines[1:])


def _section(family: str) -> str:
    if family == "losses":
        lines = _loss_table(list(PATHS), LOSS_THAT_MATTERS, shown=1)
    elif family == "cpu" and (run := load("models", "cpu")):
        lines = _tables(run)
    elif run := load(family, "hopper"):
        headlines = [row for row in run.rows if row.table.startswith(HEADLINES)]
        lines = _tables(Run(headlines, run.caption), load(family, "portable"))
    else:
        lines = []
    return "\n".join([*lines, "", ""])


def page() -> str:
    return SECTION.sub(lambda found: found[1] + _section(found[2]) + found[3], PAGE.read_text())
