"""What an array is called, whose it is, and what it is for."""

from enum import Enum


class Kind(Enum):
    VARIABLE = "variable"  # a variable or namespace constant of a Brian2 object
    DELAY = "delay"
    EVENTS = "events"  # who has had an event in this step; the variable is the event's name
    TRAIN = "train"  # a generator's spikes, or those of an input, for each step
    QUEUE = "queue"
    RECORD = "record"
    COUNT = "count"  # whole numbers that every call starts at zero
    SCALE = "scale"  # against which a surrogate measures the distance from a threshold
    CLOCK = "clock"
    CALL = "call"  # what each call sets: its start, its noise, and the length of its inputs
    WITHOUT_UPSTROKE = "without upstroke"
    SAMPLE = "sample"  # the neurons whose synapses take part in the gradient of their spikes
    COEFFICIENT = "coefficient"  # computed from constants before the run
    BOUNDARY = "boundary"  # the state as the caller holds it
    GRADIENT = "gradient"
    TAPE = "tape"
    SCRATCH = "scratch"


class Name(str):
    """Reads as ``owner.variable``, and so serves as a key, but is never parsed.

    ``note`` sets it apart from other names for the same variable.
    """

    owner: str
    variable: str
    kind: Kind
    note: str

    def __new__(
        cls, owner: str, variable: str, kind: Kind = Kind.VARIABLE, note: str = ""
    ) -> "Name":
        text = f"{owner}.{variable}" if owner else variable
        name = super().__new__(cls, f"{text}<{note}>" if note else text)
        name.owner, name.variable, name.kind, name.note = owner, variable, kind, note
        return name

    def __reduce__(self) -> tuple[type, tuple[str, str, Kind, str]]:
        return Name, (self.owner, self.variable, self.kind, self.note)

    def for_its(self, kind: Kind, note: str = "") -> "Name":
        """The name of another array that belongs to this one, such as its gradient."""
        notes = filter(None, (self.note, note or kind.value))
        return Name(self.owner, self.variable, kind, ", ".join(notes))


def events_name(group: str, event: str) -> Name:
    return Name(group, event, Kind.EVENTS, "events")
