"""A user's metric, `file.py:function`, which takes the prediction and the reference as text."""

import contextlib
from typing import SupportsFloat

from erniekit.data.text.replies import Reply
from erniekit.errors import ConfigError, DataError
from erniekit.messages import excerpt
from erniekit.metrics.metric import Metric
from erniekit.user_code import member_of


class OwnMetric(Metric):
    needs = "anything for which the function returns a number"

    def __init__(self, setting: str) -> None:
        self._setting, self._function = setting, member_of("eval_metrics", setting, "function")
        if not callable(self._function):
            raise ConfigError(f"eval_metrics: There is no function {setting}. Check its name.")

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        try:
            score = self._function(prediction.text, reference.text)
        except Exception as error:
            raise DataError(
                f"{self._setting} raised {type(error).__name__}: {str(error)[:200]}"
            ) from None
        if score is None:
            return None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if isinstance(score, SupportsFloat) and 0 <= float(score) <= 1:
                return float(score)
        raise DataError(f"{self._setting} returned {excerpt(score)}, and not 0 to 1")
