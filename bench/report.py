"""Results as Markdown and as a chart."""

import statistics

from bench.measure import medians

_CHARTED = ("Oncegate, compiled", "Oncegate", "Node peer", "Python peer", "nginx")
WORKLOADS = {"pass": "Pass-through", "first": "First execution", "replay": "Replay"}


def table(head, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [head, ["---"] * len(head), *rows]) + "\n"


def comparison(runs):
    text = []
    for connections in sorted({connections for _, _, connections in runs}):
        rows = [
            [
                WORKLOADS[workload], name, f"{r['cpu']:,.0f}", _against_node(runs, name, workload, count),
                f"{r['redis']:.1f}" if r["redis"] and workload != "pass" else "", f"{r['rate']:,.0f}",
                f"{r['p50']:,.2f}", f"{r['p99']:,.2f}", f"{r['memory']:.0f}", r["errors"],
            ]
            for (name, workload, count), some in runs.items()
            if count == connections
            for r in [medians(some)]
        ]  # fmt: skip
        head = ["Workload", "Proxy", "CPU µs", "Times Node", "Redis µs", "Requests/s", "p50 ms", "p99 ms", "MiB"]
        text.append(f"### {connections:,} connection{'s' * (connections > 1)}\n\n{table([*head, 'Errors'], rows)}")
    return "\n".join(text)


def _against_node(runs, name, workload, connections):
    """The median of the rounds' ratios, each against the same load."""
    peer = "Node peer, a browser" if name.endswith("a browser") else "Node peer"
    if name == peer or (peer, workload, connections) not in runs:
        return ""
    pairs = zip(runs[name, workload, connections], runs[peer, workload, connections], strict=True)
    return f"{statistics.median(ours['cpu'] / theirs['cpu'] for ours, theirs in pairs):.2f}"


def chart(runs, connections=64):
    """Bars of CPU per request. One that dwarfs the rest is cut short, and says so."""
    cells = [(name, workload, connections) for workload in WORKLOADS for name in _CHARTED]
    bars = [(cell[1], cell[0], medians(runs[cell])["cpu"]) for cell in cells if cell in runs]
    scale = 480 / max(cpu for _, name, cpu in bars if name != "Python peer") / 1.25
    parts, y, heading = [], 26, None
    for workload, name, cpu in bars:
        if workload != heading:
            heading, y = workload, y + 32
            parts.append(f'<text x="16" y="{y}" font-weight="bold">{WORKLOADS[workload]}</text>')
        y += 22
        width, colour = min(cpu * scale, 480), "#2f6fde" if name.startswith("Oncegate") else "#a9b2c0"
        parts += [
            f'<text x="146" y="{y}" text-anchor="end">{name}</text>',
            f'<rect x="154" y="{y - 13}" width="{width:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{160 + width:.0f}" y="{y}">{cpu:,.0f}{" (bar cut)" * (width == 480)}</text>',
        ]
    title = f'<text x="16" y="28" font-size="15">CPU µs per request at {connections} connections; less is better</text>'
    size = f'width="760" height="{y + 20}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1b2230">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', title, *parts, "</svg>\n"])
