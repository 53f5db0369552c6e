"""Hooks that belong to a `with` block, and not to the model."""

from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


def _nothing(*_: Any) -> None:
    return None


class _Hook:
    """In a copy or a pickle of the model it does nothing, so the copy's calls are not counted."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.handle: RemovableHandle | None = None
        self.copies: list[dict[int, Any]] = []

    def __call__(self, *args: Any) -> None:
        self.function(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        if self.handle is not None and id(table := self.handle.hooks_dict_ref()) in memo:
            self.copies.append(memo[id(table)])
        return _nothing

    def __reduce__(self) -> Any:
        return _Hook, (_nothing,)


class TemporaryHooks:
    """`remove` takes them off the model, and off any copy that was made of it meanwhile."""

    def __init__(self) -> None:
        self._hooks: list[_Hook] = []

    def add(
        self,
        register: Callable[..., RemovableHandle],
        function: Callable[..., None],
        **options: Any,
    ) -> None:
        hook = _Hook(function)
        hook.handle = register(hook, **options)
        self._hooks.append(hook)

    def remove(self) -> None:
        for hook in self._hooks:
            assert hook.handle is not None
            hook.handle.remove()
            for table in hook.copies:
                table.pop(hook.handle.id, None)
        self._hooks = []
