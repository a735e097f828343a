"""A step's memory in each phase, and its peak after each single change."""

from collections.abc import Mapping

import psutil

from sparsegrad_lab._internal.units import GIB
from sparsegrad_lab.labs._shared.calls import Cache, Call, call
from sparsegrad_lab.labs._shared.results import Progress, Settings, SlowResult, Table
from sparsegrad_lab.labs.fit import recipe
from sparsegrad_lab.labs.fit.recipe import KINDS, Method, Peaks, size_text

Change = Mapping[str, object]  # some settings, by name

SIZES = {  # Each has a width and a depth. The first four are those of GPT-2.
    "125M": (768, 12),
    "355M": (1024, 24),
    "775M": (1280, 36),
    "1.6B": (1600, 48),
    "2.7B": (2560, 32),
    "6.7B": (4096, 32),
}
OPTIONS = {  # The first of each is the plain step's.
    "precision": ("float32", "bfloat16 autocast", "bfloat16 weights"),
    "optimizer": ("AdamW", "Adafactor", "SGD"),
    "trained": ("all", "top 2 blocks", "LoRA"),
}
TICKS = {"checkpoints": "checkpoints", "tiles": "tiled loss", "in_backward": "update in backward"}
CHANGES: dict[str, Change] = {v: {name: v} for name, values in OPTIONS.items() for v in values[1:]}
CHANGES |= {label: {name: True} for name, label in TICKS.items()}
MOST_REAL_TOKENS, MOST_REAL_BYTES = 1024, 4 * GIB


class FitResult(SlowResult):
    """`peaks` is the estimate, and `after` has that of each of `changes` that is not made yet.

    `yours` is the user's model with its batch and loss, which only the button estimates. For a
    built-in model the button finds `measured`. With `quick`, a change that would take time to
    estimate is left out.
    """

    is_timing = False

    def __init__(self, settings: Settings, yours: tuple, found: Cache, quick: bool = False) -> None:
        self._settings, self._yours, self.ram = vars(settings), yours, settings.ram * GIB
        wanted = CHANGES | {"half the batch": {"batch_size": max(settings.batch_size // 2, 1)}}
        self.changes = {k: v for k, v in wanted.items() if v.keys() <= self._settings.keys()}
        self.calls = [self._step({})]
        self.steps = {k: self._step(v) for k, v in self.changes.items() if not self.has(v)}
        get = found.get if yours else Call.run
        self.peaks: Peaks | None = get(self.calls[0]) or None
        self.steps = {k: v for k, v in self.steps.items() if found.get(v) is not False}
        ready = {k: v for k, v in self.steps.items() if not quick or _is_quick(v)}
        self.after: dict[str, Peaks] = {k: x for k, v in ready.items() if (x := get(v))}
        self.title, self.measured = f"Your model, batch {settings.batch_size}", None
        if not yours:
            self.title = f"{settings.size}, {settings.batch_size} × {settings.length} tokens"
            self.job = call(recipe.measured, *self.calls[0].args[1:], self._method({}))
            self.measured = found.get(self.job)
            self.calls += [self.job] * bool(self.measured)

    def has(self, change: Change) -> bool:
        return change.items() <= self._settings.items()

    def on_click(self, change: Change) -> Change:
        """Returns the change, or the plain step's setting if it has been made already."""
        plain = Method()._asdict()
        return {k: plain.get(k, v) for k, v in change.items()} if self.has(change) else change

    def _method(self, change: Change) -> Call[Method]:
        now = {**self._settings, **change}
        given = {name: now[name] for name in Method._fields if name in now}
        return call(Method, **given).named("method")

    def _step(self, change: Change) -> Call[Peaks]:
        """Returns the call that estimates the step with these settings changed."""
        now, method = Settings(**{**self._settings, **change}), self._method(change)
        if self._yours:
            return call(recipe.of_your_model, *self._yours, now.batch_size, method)
        small = call(recipe.small_timelines, method).named("timelines").kept(256)
        return call(recipe.scaled_up, small, *SIZES[now.size], now.batch_size, now.length)

    def measure(self, found: Cache, progress: Progress) -> None:
        if self.peaks and not self._yours:
            tokens = self._settings["batch_size"] * self._settings["length"]
            room = min(MOST_REAL_BYTES, psutil.virtual_memory().available - GIB // 2)
            if self._settings["size"] != "125M" or tokens > MOST_REAL_TOKENS:
                raise ValueError(
                    f"a real run must have 125M parameters and at most {MOST_REAL_TOKENS:,} "
                    f"tokens, got {self.title}; choose a smaller step, and press Run again"
                )
            if self.peaks.total > room:
                raise ValueError(
                    f"a real run must fit in {room / GIB:.1f} GiB on this machine now, got "
                    f"{self.peaks.total / GIB:.1f} GiB; click one of the changes first"
                )
        jobs = [*self.calls, *self.steps.values()] if self._yours else [self.job]
        for done, job in enumerate(jobs, 1):
            try:
                found.put(job, found.get(job) or job.run())
            except Exception:
                if job is jobs[0]:
                    raise
                found.put(job, False)  # A change that the model cannot take must not hide the rest.
            progress(done / len(jobs))

    @property
    def best(self) -> str | None:
        """Returns the single change that saves most, once all are known, if it saves over 1%."""
        if not (self.peaks and self.after and self.after.keys() == self.steps.keys()):
            return None
        best = min(self.after, key=lambda label: self.after[label].total)
        return best if self.after[best].total < 0.99 * self.peaks.total else None

    @property
    def verdict(self) -> str:
        if self.peaks is None:
            return "Press Run to estimate it"
        left = self.ram - self.peaks.total
        amount = size_text(abs(left))
        return f"It leaves {amount} of RAM free" if left >= 0 else f"It needs {amount} more RAM"

    @property
    def advice(self) -> str:
        if self.peaks and self.best:
            saved = 1 - self.after[self.best].total / self.peaks.total
            return f"The best change is {self.best}, which saves {saved:.0%}"
        is_whole = self.after.keys() == self.steps.keys()
        return "No single change saves more than 1%" if is_whole else "Some are not estimated yet"

    def table(self) -> Table:
        yield "step", "phase", *(f"{kind}_bytes" for kind in KINDS)
        steps = {"estimated": self.peaks, "measured": self.measured} | self.after
        for name, peaks in steps.items():
            yield from ((name, phase, *x) for phase, x in (peaks.parts.items() if peaks else ()))

    def __str__(self) -> str:
        rows = [f"{self.title}, in {self.ram // GIB} GiB. {self.verdict}", self.peaks]
        rows += [self.measured and f"measured: {self.measured}", self.advice]
        rows += [f"  {label:20}{size_text(peaks.total):>10}" for label, peaks in self.after.items()]
        return "\n".join(map(str, filter(None, rows)))


def _is_quick(step: Call[Peaks]) -> bool:
    """Returns whether the small models that this step is scaled up from have been estimated."""
    return not isinstance(small := step.args[0], Call) or small in small.cache
