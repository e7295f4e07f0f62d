"""A user's reducers, which the stored pickles and states name. Never rename or move them."""

import rlmetrics as rlm


class Scaled(rlm.Mean):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def result(self, partial):
        return self.k * super().result(partial)


class Count(rlm.Reducer):
    def __init__(self, above):
        self.above = above

    def empty(self):
        return 0

    def partial(self, values, weights):
        return int((values > self.above).sum())

    def merge(self, left, right):
        return left + right

    def result(self, partial):
        return partial


class Range(rlm.Stats):
    """Reads the partial of a built-in reducer by position."""

    def result(self, partial):
        return partial[6] - partial[5]


class Rounded(rlm.Window):
    def __init__(self, size, digits):
        super().__init__(size)
        self.digits = digits

    def result(self, partial):
        return round(super().result(partial), self.digits)


class Total(rlm.Sum):
    def __init__(self, unit):
        self.unit = unit
