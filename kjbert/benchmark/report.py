"""Renders a benchmark's figures as text for the terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

KERNEL_PRECISIONS = ("float32", "int16", "int8")
# The key, heading and format of each figure of a program. Figures that no program has are omitted.
ROWS = (
    ("precision", "precision", "{}"),
    ("gradients", "gradients", "{}"),
    ("kernels", "kernels", "{}"),
    ("tokens_per_second", "real tokens a second", "{:,.0f}"),
    ("step_seconds", "a step, s", "{:.3f}"),
    ("rows_per_second", "rows a second", "{:,.1f}"),
    ("speed_ratio", "  times {baseline}", "{:.2f}"),
    ("lowest_cosine", "lowest cosine to {baseline}'s vector", "{:.6f}"),
    ("sent_mb", "sent by a rank in a step, MB", "{:.1f}"),
    ("int8_ratio", "  times the fastest peer in int8", "{:.2f}"),
    ("latency_ms", "one text, median, ms", "{:.2f}"),
    ("latency_ratio", "  times {baseline}'s", "{:.2f}"),
    ("share_of_limit", "  share of the matmul limit", "{:.0%}"),
    ("seconds", "whole command, s", "{:.1f}"),
    ("command_ratio", "  times as fast as {baseline}", "{:.2f}"),
    ("first_step_seconds", "first step done, s", "{:.1f}"),
    ("first_step_to_import", "  times KerasNLP's import", "{:.2f}"),
    ("loaded_to_first_step_seconds", "  since the model was loaded, s", "{:.1f}"),
    ("read_seconds", "reading and tokenizing, s", "{:.2f}"),
    ("peak_gb", "peak memory, GB", "{:.2f}"),
    ("cpu_seconds", "CPU time, s", "{:.1f}"),
    ("clients_cpu_seconds", "  and the clients'", "{:.1f}"),
    ("cpu_share", "  share of {baseline}'s", "{:.2f}"),
    ("busy_cores", "busy cores", "{:.2f}"),
    ("score", "final {metric}", "{:.3f}"),
    ("score_change", "  change from float32", "{:+.4f}"),
    ("mean_score", "  mean with other seeds", "{:.4f}"),
    ("score_spread", "  their standard deviation", "{:.4f}"),
    ("rows", "rows", "{:,}"),
    ("requests", "requests", "{:,}"),
    ("failed_requests", "  not answered with 200", "{:,}"),
    ("unequal_answers", "  answered unlike {baseline}", "{:,}"),
    ("request_median_ms", "  median latency, ms", "{:.1f}"),
    ("request_p99_ms", "  99th percentile, ms", "{:.1f}"),
    ("trials", "trials", "{:,}"),
    ("pruned", "  stopped early", "{:,}"),
    ("steps", "steps", "{:,}"),
    ("steady_steps", "  steady", "{:,}"),
    ("stalled_steps", "  stalled", "{:,}"),
    ("validations", "validations", "{:,}"),
)
# The figures of the run as a whole.
SUMMARY = (
    ("matmul_torch_gflops", "Matmul rate of PyTorch: {:.1f} GFLOP/s."),
    ("matmul_xla_gflops", "Matmul rate of XLA: {:.1f} GFLOP/s."),
    ("import_seconds", "Importing KerasNLP without TensorFlow: {:.1f} s."),
    ("shared_stretch", "All programs trained side by side for {:.0%} of the stretch."),
    ("score_before", "The starting model scores {:.3f}."),
    ("read_ratio", "Ten times the rows take {:.1f} times as long."),
    ("memory_ratio", "The long file takes {:.2f} times the memory of the short one."),
    ("one_rank_rows_per_second", "One rank of one core predicts {:,.0f} rows a second."),
    ("predict_ratio", "Two ranks predict {:.2f} times as fast,"),
    ("predict_command_ratio", "or {:.2f} times with their start-up."),
    ("clients", "serve_N has N instances a request, from {} clients that share the cores."),
    ("server_mb", "The server's memory after the last round: {:.0f} MB."),
    ("server_growth_mb", "Its growth since the first round: {:.1f} MB."),
    ("tokens_a_row", "A row has {:.1f} tokens on average."),
    ("latency_median_ms", "One text's latency, median: {:.1f} ms."),
    ("latency_p95_ms", "One text's latency, 95th percentile: {:.1f} ms."),
)
_PEER_SETUP = "{}: the {graph} graph, {lanes} at a time of batches of {batch_tokens:,} tokens."


def render(result: Mapping[str, Any]) -> str:
    """Return the text for the `result` of `run_benchmark`."""
    tables = {"scaling": _scaling, "kernels": _kernels}.get(result["suite"], _programs)
    lines = [tables(result), "{cpu}, {cores} cores, {system}.".format(**result["hardware"])]
    for side, packages in result["versions"].items():
        lines.append(f"{side}: {', '.join(f'{name} {v}' for name, v in packages.items())}.")
    return "\n".join(lines)


def _programs(result: Mapping[str, Any]) -> str:
    programs = result["programs"]
    metric = next((p["metric"] for p in programs.values() if p.get("metric")), "score")
    table = [["", *programs]]
    for key, heading, form in ROWS:
        values = [figures.get(key) for figures in programs.values()]
        if any(value is not None for value in values):
            title = heading.format(baseline=result.get("baseline"), metric=metric)
            table.append([title, *("-" if v is None else form.format(v) for v in values)])
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, row, widths)]) for name, *row in table]
    lines.append("")
    lines += [f"{name}: kjbert {p['variant']}" for name, p in programs.items() if "variant" in p]
    lines += [_PEER_SETUP.format(name, **p["way"]) for name, p in programs.items() if "way" in p]
    lines += [f"{name}'s best: {p['best']}" for name, p in programs.items() if "best" in p]
    lines += [form.format(result[key]) for key, form in SUMMARY if result.get(key) is not None]
    return "\n".join(lines)


def _kernels(result: Mapping[str, Any]) -> str:
    rows = [
        {"on one core": row["kernel"], "unit": row["unit"]}
        | {precision: f"{row[precision]:.3g}" for precision in KERNEL_PRECISIONS}
        for row in result["kernel_rates"]
    ]
    note = f"{result['tokens']:,} tokens a step, with the kernels for {result['form']}."
    return f"{_markdown(rows)}\n\n{note}"


def _scaling(result: Mapping[str, Any]) -> str:
    def shape(plan: Mapping[str, int]) -> str:
        return f"{plan['devices']} × {math.ceil(plan['threads'] / plan['devices'])}"

    checks = [
        {
            "processes": check["processes"],
            "devices × threads": shape(check),
            "step, s": f"{check['measured']:.3g}",
            "times one core's speed": f"{check['speed_up']:.2f}",
            "estimate / measured": f"{check['estimated'] / check['measured']:.2f}",
        }
        for check in result["checks"]
    ]
    plans = [
        {
            "devices × threads": shape(plan),
            "CPU work": f"{plan['work']:.2f}",
            "loss differs by": f"{plan['loss_gap']:.0e}",
        }
        for plan in result["plans"]
    ]
    estimates = [
        {
            "cores": "{hosts} hosts of {machine_cores}".format(**row).removeprefix("1 hosts of "),
            "batch": row["batch"],
            "devices × threads": shape(row["plan"]),
            **{f"{part}, s": f"{seconds:.2g}" for part, seconds in row["parts"].items()},
            "tokens/s": f"{float(format(row['tokens_per_second'], '.2g')):,.0f}",
            "efficiency": f"{row['efficiency']:.0%}",
        }
        for row in result["estimates"]
    ]
    rates = (f"{name} {rate / 1e9:.3g}" for name, rate in result["rates"].items())
    blocks = [_markdown(rows) for rows in (checks, plans, estimates) if rows]
    blocks.append(f"Rates of one core, in billions a second: {', '.join(rates)}.")
    blocks.append(f"Kernels: {result['kernels']}. Precision: {result['precision']}.")
    return "\n\n".join(blocks)


def _markdown(rows: Sequence[Mapping[str, object]]) -> str:
    cells: list[Any] = [rows[0], *(row.values() for row in rows)]
    header, *body = (f"| {' | '.join(map(str, row))} |" for row in cells)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])
