"""What a pass costs for each token that it has beyond one a reply, and for a change of shape.

The curve is far from straight: on a CPU a batch of four can be faster than one of three. It is
learned by comparing a pass with smaller ones just before it, whose costs are known, since a
machine's speed drifts and that ratio does not. Those must be warm: after a change of shape
llama.cpp builds a new graph, and CUDA replays one only from its third pass on.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

# The cost of a warm pass with so many extra tokens, where that of a pass with none is 1.
Curve = Sequence[float]

# A size is known by the median of its last samples, once it has enough to outvote a stall.
_MOST_SAMPLES, _ENOUGH_SAMPLES = 9, 3
# Until then its extra cost is taken to be this share of what the known ones suggest, so that it is
# tried where it is nearly worth it.
_HOPE = 0.9
# So often, a size that has not been used is doubted again.
_AGE_PASSES = 2048
# How many passes back a comparison may reach.
_RECENT_PASSES = 8


@dataclass(frozen=True)
class Device:
    """What is assumed of a kind of device before anything is timed."""

    is_gpu: bool
    # After a change of shape, so many passes are slower, and in all by so many plain passes.
    cold_passes: int
    change_cost: float
    # The most passes without a warm plain one, which is the yardstick.
    most_without_plain: int

    def typical_cost(self, batch_tokens: int) -> float:
        if self.is_gpu:
            return 0.97 + 0.03 * batch_tokens
        # llama.cpp's CPU kernels take tokens four at a time, and the rest one by one.
        fours, ones = divmod(batch_tokens, 4)
        return (0.7 if fours else 0.4) + 0.8 * fours + 0.6 * ones


CPU = Device(is_gpu=False, cold_passes=1, change_cost=0.01, most_without_plain=48)
GPU = Device(is_gpu=True, cold_passes=2, change_cost=0.3, most_without_plain=512)


class Pass(NamedTuple):
    extra_tokens: int
    seconds: float
    # How many passes just before it had its shape.
    repeats: int


class RunningMedian:
    """`value` is the guess until there are enough samples."""

    def __init__(self, guess: float) -> None:
        self.samples: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self.value = guess

    @property
    def is_known(self) -> bool:
        return len(self.samples) >= _ENOUGH_SAMPLES

    def note(self, sample: float) -> None:
        self.samples.append(sample)
        if self.is_known:
            self.value = median(self.samples)


class LearnedCurve:
    """For one number of replies, at about one length of context."""

    def __init__(self, guess: Curve, device: Device) -> None:
        self._guess, self._device = np.array(guess), device
        self._costs = {0: RunningMedian(1.0)}
        self._costs[0].samples.extend([1.0] * _ENOUGH_SAMPLES)
        self._change_cost = RunningMedian(device.change_cost)
        self._used: set[int] = set()
        self._warm: deque[tuple[int, Pass]] = deque(maxlen=_RECENT_PASSES)
        self._cold_seconds: list[float] = []
        self._passes = self._pairs = self._since_plain = 0
        self._update()

    @property
    def change_cost(self) -> float:
        # Noise can hide a small cost, so a low estimate is not believed beyond the guess's half.
        return max(self._change_cost.value, self._device.change_cost / 2)

    @property
    def wants_plain_pass(self) -> bool:
        """Often at first, and then seldom."""
        most = self._device.most_without_plain
        return self._since_plain >= min(most // 12 * (1 + self._pairs // 4), most)

    @property
    def has_timed_a_draft(self) -> bool:
        return any(size and cost.is_known for size, cost in self._costs.items())

    def knows(self, size: int) -> bool:
        return size in self._costs and self._costs[size].is_known

    def note(self, number: int, new: Pass) -> None:
        """`number` counts all passes, also those that belong to no curve or to another."""
        size, is_warm = new.extra_tokens, new.repeats >= self._device.cold_passes
        # A CPU's runs are too short to wait for, and its cold pass is hardly slower.
        if size and (is_warm or not self._device.is_gpu):
            self._compare(number, new)
        if is_warm:
            self._warm.append((number, new))
        if new.repeats <= self._device.cold_passes:
            self._note_change(new)
        self._since_plain = 0 if is_warm and not size else self._since_plain + 1
        self._used.add(size)
        self._passes += 1
        if self._passes % _AGE_PASSES == 0:
            self._age()

    def _compare(self, number: int, new: Pass) -> None:
        plain_seconds = [
            seconds / self.hoped[size]
            for earlier, (size, seconds, _) in self._warm
            if number - earlier <= _RECENT_PASSES and size < new.extra_tokens and self.knows(size)
        ]
        if plain_seconds:
            cost = self._costs.setdefault(new.extra_tokens, RunningMedian(1.0))
            cost.note(max(new.seconds / median(plain_seconds), 1))
            self._pairs += 1
            self._update()

    def _note_change(self, new: Pass) -> None:
        """The cold passes of a run, against its first warm one."""
        cold = self._cold_seconds[: new.repeats]
        # On a CPU, and beside a dear pass, it is lost in the noise.
        cost = self.hoped[new.extra_tokens]
        if len(cold) == self._device.cold_passes and self._device.is_gpu and cost < 2:
            plain_seconds = new.seconds / cost
            self._change_cost.note((sum(cold) - len(cold) * new.seconds) / plain_seconds)
        self._cold_seconds = [*cold, new.seconds]

    def _age(self) -> None:
        for size, cost in self._costs.items():
            while size and size not in self._used and cost.is_known:
                cost.samples.popleft()
        self._used.clear()
        self._update()

    def _update(self) -> None:
        # The guess is stretched to fit. Small costs are noisy, so they weigh less, and size 0
        # stands for the guess itself.
        extra = np.maximum(self._guess[list(self._costs)] - 1, 0.01)
        stretches = np.array([median(cost.samples) - 1 for cost in self._costs.values()]) / extra
        weights = extra * [len(cost.samples) for cost in self._costs.values()]
        stretches[0] = weights[0] = 1
        order = stretches.argsort()
        stretch = stretches[order[weights[order].cumsum().searchsorted(weights.sum() / 2)]]
        self.hoped: list[float] = (1 + (self._guess - 1) * stretch * _HOPE).tolist()
        for size, cost in self._costs.items():
            if cost.is_known:
                self.hoped[size] = cost.value


class PassCosts:
    def __init__(self, most: int, device: Device) -> None:
        self._most, self.device = most, device
        self._fixed: dict[int, Curve] = {}
        self._learned: dict[tuple[int, int], LearnedCurve] = {}

    def fixed(self, replies: int) -> Curve:
        """For a request with a seed, whose batches must not depend on timing."""
        if replies not in self._fixed:
            costs = [self.device.typical_cost(replies + extra) for extra in range(self._most + 1)]
            self._fixed[replies] = [max(cost / costs[0], 1) for cost in costs]
        return self._fixed[replies]

    def learned(self, replies: int, cells: int) -> LearnedCurve:
        """Attention makes an extra token dearer in a long context, so each doubling has its own."""
        key = replies, (cells // 2048).bit_length()
        if key not in self._learned:
            self._learned[key] = LearnedCurve(self.fixed(replies), self.device)
        return self._learned[key]
