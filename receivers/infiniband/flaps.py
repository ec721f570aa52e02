"""Counts the times that a link went down."""

_STUCK = 255


class LinkDowns:
    """Joins two partial views. `link_downed` sees drops between readings but sticks at 255; the
    port's state never sticks but sees only the drops that last until a reading."""

    def __init__(self) -> None:
        self.total = 0
        self._up: bool | None = None
        self._counter: int | None = None
        self._just_rose = False
        self._owed = 0
        """Drops seen in the state that the counter may yet report."""

    def update(self, up: bool | None, counter: int | None) -> None:
        """Take one reading. `None` is unknown."""
        rise = 0
        if counter is not None:
            if self._counter is not None:
                rise = counter - self._counter if counter >= self._counter else counter  # A reset.
            self._counter = counter
        repaid = min(rise, self._owed)
        self._owed -= repaid
        rise -= repaid
        # The two are not read at one instant, so either may show a drop one reading early.
        if self._up and up is False and not rise and not self._just_rose:
            self._owed += 1
            self.total += 1
        self.total += rise
        self._just_rose = rise > 0 and counter != _STUCK
        if up and counter is not None:
            self._owed = 0
        if up is not None:
            self._up = up
