"""What one reading of a program finds out for the next.

The front end lowers a program from top to bottom, which is one *reading*. A later line may show that an earlier one was
lowered wrongly: a variable that starts as 0 is given a float, or an array grows. The reading notes that, and
`build` starts another.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from meshloom.frontend.core.values import Dtypes, Key, NumberType


@dataclass
class Lessons:
    """What later lines teach about earlier ones. `news` says that this reading has added to it."""

    types: dict[Key, dict[Hashable, NumberType]] = field(
        default_factory=dict
    )  # what each place gives a variable or array
    dtypes: dict[Key, dict[Hashable, Dtypes]] = field(default_factory=dict)
    varying: set[Key] = field(default_factory=set)  # variables assigned inside a branch or a loop
    hoisted: dict[Key, set[Key]] = field(default_factory=dict)  # by call: names read outside the block that set them
    copied: set[Key] = field(default_factory=set)  # names that cannot share an array with another
    valued: set[Key] = field(default_factory=set)  # calls that return a value after a return without one
    growing: set[Key] = field(default_factory=set)
    rows: dict[Key, tuple[int, ...]] = field(default_factory=dict)
    capacities: dict[Key, int] = field(default_factory=dict)
    sizes: set[str] = field(default_factory=set)  # the parameters that those capacities rest on
    stored: set[Key] = field(default_factory=set)  # formulas that have to be stored, and assignments that overlap
    slots: dict[Key, tuple[tuple[int, ...], str]] = field(default_factory=dict)  # the shape and the dtype of each
    shrinking: set[Key] = field(default_factory=set)  # the axes of slots whose extents are variables
    complex: set[Key] = field(default_factory=set)  # real names that a loop or a branch makes complex
    decided: set[Key] = field(default_factory=set)  # open loops whose first test follows from the arguments
    borrowing: set[Key] = field(default_factory=set)  # slots that are written while they stand for a parameter
    remedies: dict[Key, str] = field(default_factory=dict)  # how each loop or branch is taken apart
    news: bool = False

    def start_again(self, statement: Key, remedy: str) -> None:
        """Taking a statement apart voids what was learned about the names in it."""
        if self.remedies.get(statement) != remedy:
            vars(self).update(vars(Lessons(remedies=self.remedies | {statement: remedy}, news=True)))

    def note(self, known: set[Key], key: Key) -> None:
        if key not in known:
            known.add(key)
            self.news = True
