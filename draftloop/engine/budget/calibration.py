"""Calibrates a drafter's confidence against the acceptance of its verified nodes."""

import math

import numpy as np

_EDGE = 6  # claims are cut off at these log-odds
_BINS = np.arange(-2 * _EDGE, 2 * _EDGE + 1) / 2
_TERMS = np.stack([_BINS, np.ones_like(_BINS)], 1)
_HONEST = np.array([1.0, 0.0])
_TRUST = np.diag([3.0, 0.3])  # how strongly the slope and the offset are held to `_HONEST`
_FLATTEST = 0.1
_MEMORY = 0.993  # per step: evidence halves in 100


class Calibration:
    """A logistic fit of acceptance on the log-odds of the claimed chance (Platt scaling).

    It keeps the order of claims, so a child never comes to outrank its parent.
    """

    def __init__(self) -> None:
        self._tried, self._accepted = np.zeros(len(_BINS)), np.zeros(len(_BINS))
        self._slope, self._offset = _HONEST.tolist()
        self.hits = 0  # all the nodes that were ever accepted

    def __call__(self, claim: float) -> float:
        return _chance(self._slope * _log_odds(claim) + self._offset)

    def claim_for(self, chance: float) -> float:
        """The drafter's confidence at which a node is accepted with that `chance`."""
        return _chance((_log_odds(chance) - self._offset) / self._slope)

    def record(self, claim: float, accepted: bool) -> None:
        at = round(2 * (_log_odds(claim) + _EDGE))
        self._tried[at] += 1
        self._accepted[at] += accepted
        self.hits += accepted

    def refit(self, steps: int) -> None:
        """Update the fit with the nodes that were verified in the last `steps` steps."""
        fit = np.array([self._slope, self._offset])
        for _ in range(8):  # damped Newton steps, from a fit that is nearly right already
            chances = (1 + np.tanh(_TERMS @ fit / 2)) / 2
            pull = _TERMS.T @ (self._accepted - self._tried * chances) - _TRUST @ (fit - _HONEST)
            bend = (_TERMS.T * self._tried * chances * (1 - chances)) @ _TERMS + _TRUST
            step = np.linalg.solve(bend, pull)
            if fit[0] + step[0] < _FLATTEST:
                step[0] = _FLATTEST - fit[0]
                step[1] = (pull[1] - bend[1, 0] * step[0]) / bend[1, 1]
            size = abs(_TERMS @ step).max()
            fit += step / max(1.0, size / 2)
            if size < 0.3:
                break
        self._slope, self._offset = fit.tolist()
        self._tried *= _MEMORY**steps
        self._accepted *= _MEMORY**steps


def _log_odds(chance: float) -> float:
    inside = min(max(chance, 1e-9), 1 - 1e-9)
    return min(max(math.log(inside / (1 - inside)), -_EDGE), _EDGE)


def _chance(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2
