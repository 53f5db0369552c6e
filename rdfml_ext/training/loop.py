"""The loop that drives every method: validation, metrics, checkpoints and interruption."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from rdfml_ext._support import ranks
from rdfml_ext._support.files import write_atomically
from rdfml_ext._support.progress import progress_bar
from rdfml_ext.data.images import sheet_png
from rdfml_ext.training.run import Record, Run, sole_writer
from rdfml_ext.training.storage import save_state

if TYPE_CHECKING:
    from rdfml_ext.training.method import Method


@contextmanager
def _stop_requests() -> Iterator[Callable[[], bool]]:
    """Turn the first Ctrl-C or SIGTERM into a request to stop. A second acts at once."""
    asked = torch.zeros(1)
    handled = (
        [signal.SIGINT, signal.SIGTERM]
        if threading.current_thread() is threading.main_thread()
        else []
    )

    def ask(*_: Any) -> None:
        if asked:
            raise KeyboardInterrupt
        asked.fill_(1)

    def anyone_asked() -> bool:
        votes = asked.clone()
        ranks.average([votes])
        return bool(votes)

    previous = {number: signal.signal(number, ask) for number in handled}
    try:
        yield anyone_asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Loop:
    """Runs a method to its last step. Every rank runs it, and the first alone writes."""

    def __init__(
        self, method: "Method", run: Run | None, callback: Callable[[Record], None] | None
    ) -> None:
        self.method, self.run, self.callback = method, run, callback
        self.writer = run if ranks.rank() == 0 else None
        self.records: list[Record] = []
        self.best: dict[str, Any] | None = None

    def __call__(self, resume: bool, overwrite: bool, save_every: float, progress: bool) -> None:
        method = self.method
        with ExitStack() as stack:
            if self.run is not None:
                self._open(self.run, stack, resume, overwrite)
            should_stop = stack.enter_context(_stop_requests())
            steps = range(method.steps_done, method.total_steps)
            bar = stack.enter_context(
                progress_bar(steps, method.name, shown=progress, done=steps.start, total=steps.stop)
            )
            saved_at = time.monotonic()
            for _ in bar:
                metrics = method.step()
                if method.steps_done % method.config.validate_every == 0 or method.finished:
                    bar.set_postfix(self._validate(metrics), refresh=False)
                if should_stop():
                    self._save()
                    raise KeyboardInterrupt
                if time.monotonic() - saved_at >= save_every:
                    self._save()
                    saved_at = time.monotonic()
            self._save()

    def _open(self, run: Run, stack: ExitStack, resume: bool, overwrite: bool) -> None:
        description = self.method.describe()

        def claim() -> Any:
            stack.enter_context(sole_writer(run.folder))
            return run.prepare(description, resume, overwrite)

        state = ranks.on_first_rank(claim)
        if state is not None:
            self.method.load_state_dict(state["method"])
            self.records, self.best = state["records"], state["best"]
        if self.writer:
            self.writer.rewrite(self.records)

    def _validate(self, metrics: dict[str, float]) -> dict[str, float]:
        method = self.method
        scores = method.validate()
        record = {"step": method.steps_done, **metrics, **scores, **method.summary()}
        self.records.append(record)
        if scores and (self.best is None or sum(scores.values()) > self.best["score"]):
            weights = {key: tensor.clone() for key, tensor in method.encoder.state_dict().items()}
            self.best = {
                "step": method.steps_done,
                "score": sum(scores.values()),
                "weights": weights,
            }
        if self.writer:
            self.writer.append(record)
        if self.callback and ranks.rank() == 0:
            self.callback(record)
        return scores or metrics

    def _save(self) -> None:
        """The checkpoint holds everything, so the other files can always be written again."""
        if self.writer is None:
            return
        state = {"method": self.method.state_dict(), "records": self.records, "best": self.best}
        save_state(self.writer.checkpoint, state)
        self.writer.save_weights("last", self.method.encoder.state_dict())
        if self.best is not None:
            self.writer.save_weights("best", self.best["weights"])
        if (images := self.method.sample_images()) is not None:
            write_atomically(
                self.writer.recovered, sheet_png(images.flatten(0, 1), images.shape[1])
            )
