"""The line of a report that says how unevenly the experts may be loaded."""

from memfit.core.routing import Imbalance


def describe_imbalance(imbalance: Imbalance) -> str:
    opening, most = "That is with evenly loaded experts.", f"{imbalance.most:.3g}"
    if imbalance.fits_up_to is None:
        return f"{opening} It has room for any imbalance: no rank can get over {most} times its share of the tokens."
    if imbalance.fits_up_to > 1:
        limit = f"It stops fitting once a rank receives over {imbalance.fits_up_to:.3g} times its share of the tokens"
    else:
        limit = "It has no room for a rank to receive more than its share of the tokens"
    oom = f", and may OOM from {imbalance.runs_out_from:.3g} times" if imbalance.runs_out_from else ""
    return f"{opening} {limit}{oom}. The most possible is {most} times."
