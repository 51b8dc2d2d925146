"""Draws each race's speed-ups as a bar chart."""

from pathlib import Path

from benchmarks.measure import CaseResult

COLOURS = {"onnxruntime": "#3b6fb6", "openvino": "#e08a1e"}
NAMES = {"onnxruntime": "over ONNX Runtime", "openvino": "over OpenVINO"}
BAR = 0.38


def draw(suites: dict[str, list[CaseResult]], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    counts = [len(results) for results in suites.values()]
    figure = Figure(figsize=(7, 0.9 + 0.3 * sum(counts) + 0.35 * len(counts)), layout="constrained")
    panels = figure.subplots(len(counts), sharex=True, height_ratios=counts, squeeze=False)[:, 0]
    bars = {}
    for axes, (title, results) in zip(panels, suites.items()):
        for row, result in enumerate(results):
            rivals = result.engines[1:]
            for place, rival in enumerate(rivals):
                height = row + (place - (len(rivals) - 1) / 2) * BAR
                bar = axes.barh(height, rival.speed_up, BAR, color=COLOURS.get(rival.engine, "grey"))
                axes.bar_label(bar, fmt="%.2f", fontsize=7, padding=2)
                bars[NAMES.get(rival.engine, rival.engine)] = bar
        axes.set_yticks(range(len(results)), [result.label for result in results], fontsize=8)
        axes.set_ylim(len(results) - 0.5, -0.5)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=9, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Speed-up (above 1, Tensmith is faster)")
    figure.legend(bars.values(), bars.keys(), loc="outside upper center", ncols=2, frameon=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensmith"}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
