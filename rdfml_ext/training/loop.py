"""The loop that drives every method: validation, metrics, checkpoints and interruption."""

import copy
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, Protocol

from torch import Tensor

from rdfml_ext._support import ranks
from rdfml_ext._support.errors import DivergenceError, InputError
from rdfml_ext._support.files import write_atomically
from rdfml_ext._support.progress import progress_bar
from rdfml_ext._support.storage import load_state, save_state
from rdfml_ext.data.images import sheet_png
from rdfml_ext.nn.encoder import FROZEN, Encoder, describe_encoder
from rdfml_ext.training.run import Record, Run, sole_writer


class Trainable(Protocol):
    """What the loop needs of a method. `Method` says what each member does."""

    name: ClassVar[str]
    config: Any
    encoder: Encoder
    steps_done: int

    @property
    def total_steps(self) -> int: ...
    def step(self) -> dict[str, float]: ...
    def validate(self) -> dict[str, float]: ...
    def calibrate(self) -> list[tuple[int, float]]: ...
    def summary(self) -> dict[str, Any]: ...
    def sample_images(self) -> Tensor | None: ...
    def describe(self) -> dict[str, Any]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@contextmanager
def _stop_requests() -> Iterator[Callable[[], bool]]:
    """Turn the first Ctrl-C or SIGTERM into a request to stop. A second acts at once."""
    asked = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()

    def ask(*_: Any) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    handled = [signal.SIGINT, signal.SIGTERM] if on_main else []
    previous = {number: signal.signal(number, ask) for number in handled}
    try:
        yield lambda: ranks.any_rank(asked.is_set())
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Loop:
    """Runs a method to its last step. Every rank runs it, and the first alone writes.

    Args:
        adopt: Gets the description of a run that is to be resumed, and may refuse it.
    """

    def __init__(
        self,
        method: Trainable,
        run: Run | None,
        adopt: Callable[[Run, dict[str, Any]], None],
        callback: Callable[[Record], None] | None,
    ) -> None:
        self.method, self.run, self.adopt, self.callback = method, run, adopt, callback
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
                finished = method.steps_done >= steps.stop
                if finished or method.steps_done % method.config.validate_every == 0:
                    bar.set_postfix(self._validate(metrics), refresh=False)
                if should_stop():
                    self._save()
                    raise KeyboardInterrupt
                if not finished and time.monotonic() - saved_at >= save_every:
                    self._save()
                    saved_at = time.monotonic()
            self._save()

    def _open(self, run: Run, stack: ExitStack, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise InputError("choose one of resume and overwrite")

        def claim() -> dict[str, Any] | None:
            stack.enter_context(sole_writer(run.folder))
            run.give_way()
            if resume and run.manifest.exists():
                return run.description()
            run.check_free(overwrite)
            return None

        if (stored := ranks.on_first_rank(claim)) is not None:
            self.adopt(run, stored)
            self._restore(run)
        self.description = self.method.describe()
        if self.writer and stored is None and run.manifest.exists():
            self.writer = run.successor()
            self.writer.folder.mkdir()
            stack.callback(run.give_way)
        elif self.writer and stored is None:
            run.write_description(self.description)
        if self.writer:
            self.writer.rewrite(self.records)

    def _restore(self, run: Run) -> None:
        def read() -> Any:
            if run.checkpoint.exists():
                return load_state(run.checkpoint)
            if run.weights("last").exists() or run.weights("best").exists():
                raise InputError(
                    f"cannot resume {run.folder}: it has weights, but no {run.checkpoint.name} to "
                    "go on from; use overwrite to train it again"
                )
            return None

        if (state := ranks.on_first_rank(read)) is not None:
            try:
                self.method.load_state_dict(state["method"])
                self.records, self.best = state["records"], state["best"]
            except (LookupError, TypeError, RuntimeError) as error:
                raise InputError(
                    f"{run.checkpoint} does not fit this run: {error!r:.200}"
                ) from error

    def _validate(self, metrics: dict[str, float]) -> dict[str, float]:
        method, encoder = self.method, self.method.encoder
        scores = method.validate()
        record = {"step": method.steps_done, **metrics, **scores, **method.summary()}
        self.records.append(record)
        improved = scores and (self.best is None or sum(scores.values()) > self.best["score"])
        if improved or method.steps_done >= method.total_steps:
            encoder.calibration = method.calibrate()
        if improved and encoder.spec.arch != FROZEN:
            self.best = {
                "step": method.steps_done,
                "score": sum(scores.values()),
                "weights": copy.deepcopy(encoder.state_dict()),
                "calibration": encoder.calibration,
            }
        if self.writer:
            self.writer.append(record)
        if self.callback and ranks.rank() == 0:
            self.callback(record)
        return scores or metrics

    def _save(self) -> None:
        """The checkpoint holds everything, so the other files can always be written again."""
        method, writer, best = self.method, self.writer, self.best
        weights, notes = method.encoder.state_dict(), describe_encoder(method.encoder)
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise DivergenceError(
                f"the weights stopped being finite by step {method.steps_done}; lower "
                "optimisation.lr, or check the inputs for NaN"
            )
        if writer is None or self.run is None:
            return
        state = {"method": method.state_dict(), "records": self.records, "best": best}
        save_state(writer.checkpoint, state)
        save_state(writer.weights("last"), weights, notes)
        if best is not None:
            notes |= {"calibration": best.get("calibration", [])}
            save_state(writer.weights("best"), best["weights"], notes)
        if (images := method.sample_images()) is not None:
            write_atomically(writer.recovered, sheet_png(images.flatten(0, 1), images.shape[1]))
        if writer is not self.run:
            writer.write_description(self.description)
            self.run.give_way()
            self.writer = self.run
