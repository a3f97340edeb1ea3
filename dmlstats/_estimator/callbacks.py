"""scikit-learn's callbacks, for the estimators whose counterparts have `set_callbacks`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sklearn import get_config
from sklearn.callback import CallbackContext, CallbackSupportMixin, with_callbacks
from sklearn.utils.metadata_routing import process_routing

# Returns the fitted attributes of the model so far. It is called only if a callback needs them.
type AttributeFactory = Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class FitTask:
    """A fit or a part of one, whose start and end are reported to the callbacks of `estimator`."""

    estimator: Any
    context: CallbackContext
    X: Any
    y: Any
    begin_metadata: Mapping[str, Any]
    end_metadata: Mapping[str, Any]

    def create_subtask(self, name: str, **options: Any) -> "FitTask":
        """Return a part of this task. `options` are those of `CallbackContext.subcontext`."""
        return replace(self, context=self.context.subcontext(task_name=name, **options))

    def report_begin(self, get_attributes: AttributeFactory | None = None) -> None:
        self.context.call_on_fit_task_begin(
            estimator=self.estimator, X=self.X, y=self.y, metadata=self.begin_metadata,
            reconstruction_attributes=get_attributes,
        )  # fmt: skip

    def report_end(self, get_attributes: AttributeFactory | None = None) -> bool:
        """Return whether a callback asks to stop."""
        return self.context.call_on_fit_task_end(
            estimator=self.estimator, X=self.X, y=self.y, metadata=self.end_metadata,
            reconstruction_attributes=get_attributes,
        )  # fmt: skip


class CallbackMixin(CallbackSupportMixin):
    """Adds `set_callbacks`. It precedes the estimator's base, and `fit` calls `_run_fit_task`."""

    @with_callbacks
    def _run_fit_task(
        self,
        fit: Callable[[FitTask], Any],
        X: Any,
        y: Any,
        metadata: Mapping[str, Any],
        max_subtasks: int | None = 0,
        method_name: str = "fit",
    ) -> Any:
        """Return `fit(task)`, called between the callbacks' hooks.

        `metadata` has the other arguments of the fit method by name, such as `sample_weight`.
        """
        passed = metadata.items() if has_callbacks(self) else ()
        begin = end = {name: value for name, value in passed if value is not None}
        if begin and get_config()["enable_metadata_routing"]:
            routed = process_routing(self, method_name, **begin).callback
            begin, end = routed.on_fit_task_begin, routed.on_fit_task_end
        context = self._init_callback_context(max_subtasks=max_subtasks)
        task = FitTask(self, context, X, y, begin, end)
        task.report_begin()
        result = fit(task)
        task.report_end(dict)
        return result


def has_callbacks(estimator: Any) -> bool:
    return hasattr(estimator, "_skl_callbacks")
