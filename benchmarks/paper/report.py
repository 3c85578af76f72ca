"""Writes results as JSON, plots and Markdown tables."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from benchmarks.paper.policies import PAGED, SYSTEMS
from benchmarks.report import table

Row = dict[str, Any]
Curves = dict[str, dict[float, float]]  # y by x, for each line
COLOURS = dict(zip(SYSTEMS, ("#888888", "#cc79a7", "#e69f00", "#009e73", "#0072b2"), strict=True))


@dataclass(frozen=True)
class Report:
    folder: Path

    def save(self, name: str, tables: dict[str, list[Row]], **details: Any) -> None:
        """Print the tables, and keep them and the details in `name`.json."""
        for title, rows in tables.items():
            print(f"<!-- table:{title} -->\n{markdown(rows)}\n", flush=True)
        text = json.dumps(_rounded(details | {"tables": tables}), indent=1, ensure_ascii=False)
        (self.folder / f"{name}.json").write_text(text + "\n", encoding="utf-8")

    def plot(self, name: str, panels: dict[str, Curves], x: str, y: str, log: str = "xy") -> None:
        figure = Figure(figsize=(0.8 + 3.8 * len(panels), 3.3), layout="constrained")
        for axes, (title, curves) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            for label, curve in curves.items():
                xs, width = sorted(curve), 2.2 if label == PAGED else 1.3
                axes.plot(xs, [curve[each] for each in xs], ".-", label=label, color=COLOURS.get(label), lw=width)
            axes.set(**{f"{letter}scale": "log" for letter in log}, xlabel=x, ylabel=y)
            for axis in (getattr(axes, f"{letter}axis") for letter in log):
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter(FormatStrFormatter("%g"))
                axis.set_minor_formatter(NullFormatter())
            axes.set_title(title, fontsize=10)
            axes.grid(alpha=0.3)
            axes.legend(fontsize=7)
        figure.savefig(self.folder / f"{name}.png", dpi=80)


def markdown(rows: list[Row]) -> str:
    if not rows:
        return "Not run."
    return table(list(rows[0]), ([_cell(value) for value in row.values()] for row in rows))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}" if value else "0"
    return "" if value is None else str(value)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {_rounded(key): _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value
