"""A signal that the product has never heard of, written against `haltline.monitor` alone."""

import math

from haltline.monitor.signals import Needs, Score, Signal


class Length(Signal):
    """How many tokens the answer has had, so a threshold of k halts it after k."""

    stage = "length"
    needs_template = False
    needs = Needs(steps=math.inf)

    def read(self, evidence):
        tokens = len(evidence.margins)
        evidence.scores["length_score"] = float(tokens)
        return Score(tokens, tokens, upto=math.inf if evidence.ending else tokens)
