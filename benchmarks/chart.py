"""The README's chart: how many times faster tostatic runs each workload than each peer."""

import matplotlib.figure

from .races import speedups
from .report import number

_PEERS = {
    "JAX": ("#0072b2", "o"),
    "torch.compile": ("#d55e00", "s"),
    "torch": ("#e69f00", "D"),
    "Numba": ("#009e73", "^"),
    "NumPy": ("#777777", "v"),
    "autograd": ("#cc79a7", "P"),
}


def draw(results, path):
    best = speedups(results, *_PEERS)
    names = sorted(best, key=best.get)
    figure = matplotlib.figure.Figure((8, 4.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.barh(names, [best[name] - 1 for name in names], 0.6, left=1, color="#cfe3f3", label="over the best peer")
    for peer, (colour, marker) in _PEERS.items():
        if ratios := speedups(results, peer):
            axes.scatter(ratios.values(), ratios.keys(), 30, colour, marker=marker, label=peer, zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlim(left=min(0.8, 0.8 * best[names[0]]))
    axes.set_xlabel("the peer's time over tostatic's (right of the line, tostatic is faster)")
    axes.set_yticks(range(len(names)), [f"{name}  {number(best[name])}x" for name in names])
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=7, frameon=False, handletextpad=0.2, columnspacing=0.9)
    figure.suptitle("tostatic on plain NumPy, against peers given hand-ported loops")
    figure.savefig(path)
