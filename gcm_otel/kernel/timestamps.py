"""The time of day in a log line's prefix."""

import re
from datetime import datetime, timedelta

from gcm_otel.signals import SECOND

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_ISO = re.compile(rf"(\d{{4}}-\d\d-\d\d[T ]{_CLOCK})(Z| UTC|[+-]\d\d:?\d\d)?")
_NAMED = re.compile(
    rf"(?:(\d{{4}}) )?({'|'.join(_MONTHS)}) +(\d\d?) (?:(\d{{4}}) )?({_CLOCK})(?: (\d{{4}})\b)?"
)
_EPOCH = re.compile(r"(?<![\w.\[])(\d{10})\.(\d{6})\b")


def wall_time_ns(prefix: str, now_ns: int) -> int | None:
    """`None` where the prefix has only an uptime, or a month that is not in English.

    A time with no zone is local, and one with no year is the latest that is not in the future.
    """
    try:
        if match := _ISO.search(prefix):
            return _ns(datetime.fromisoformat(match[1] + (match[2] or "").replace(" UTC", "Z")))
        if match := _NAMED.search(prefix):
            rest = f"{_MONTHS.index(match[2]) + 1:02}-{match[3]:0>2}T{match[5]}"
            if year := match[1] or match[4] or match[6]:
                return _ns(datetime.fromisoformat(f"{year}-{rest}"))
            # A day's slack, for a log from a zone that is ahead.
            latest = datetime.fromtimestamp(now_ns // SECOND).astimezone() + timedelta(days=1)
            this_year = latest.year - (rest > latest.strftime("%m-%dT%H:%M:%S"))
            return _ns(datetime.fromisoformat(f"{this_year}-{rest}"))
    except (ValueError, OverflowError):
        return None
    match = _EPOCH.search(prefix)
    return int(match[1] + match[2]) * 1000 if match else None


def _ns(moment: datetime) -> int:
    return round(moment.timestamp() * 1_000_000) * 1000
