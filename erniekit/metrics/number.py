"""Whether the answer's last number is the reference's last, as GSM8K is scored."""

import re
import unicodedata
from decimal import Decimal

from erniekit.data.text.replies import Reply
from erniekit.metrics.metric import Metric

# A dash after a digit, a Latin letter or a bracket subtracts or joins, and is no sign.
_NUMBER = re.compile(
    r"((?<![\dA-Za-z)])[-−][$€£¥]?)?"
    r"((?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


class LastNumber(Metric):
    needs = "a number"

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        meant = _last_number(reference.text)
        return None if meant is None else float(_last_number(prediction.text) == meant)


def _last_number(text: str) -> Decimal | None:
    # Full-width commas divide Chinese clauses, and not thousands.
    found = _NUMBER.findall(unicodedata.normalize("NFKC", text.replace("，", " ")))
    if not found:
        return None
    sign, digits = found[-1]
    return Decimal("-" * bool(sign) + digits.replace(",", ""))
