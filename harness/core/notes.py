"""A message for the user, in the form that they see and in the form that a published page may show."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

BUSY_MACHINE = "busy-machine"  # the code of the warning that other programs disturbed the timing


@dataclass(frozen=True)
class Note:
    """A note, a reason or a warning.

    The terminal and the stored run get `text`. If that quotes an error or names the user's files, the code that writes
    it must also give `redacted`, the same message without those details, which is what a published page gets.
    """

    text: str
    redacted: str | None = None
    model: str | None = None  # the title of the model, if this is a warning about a single model
    code: str | None = None  # a fixed name for a warning that programs look for, such as `BUSY_MACHINE`

    @staticmethod
    def of(message: "str | Note") -> "Note":
        """Return the message as a note. A plain string is taken to hold nothing private."""
        return Note(message) if isinstance(message, str) else message

    @staticmethod
    def join(messages: Iterable["str | Note | None"]) -> "Note | None":
        """Return these messages as one note, with spaces between them, or None if there are none."""
        notes = [Note.of(message) for message in messages if message]
        if not notes:
            return None
        text = " ".join(note.text for note in notes)
        public = " ".join(note.public for note in notes)
        return Note(text, None if public == text else public)

    @property
    def public(self) -> str:
        """Return the text that a published page may show."""
        return self.text if self.redacted is None else self.redacted

    def changed(self, change: Callable[[str], str]) -> "Note":
        """Return the note with the same change made to both of its forms."""
        return replace(self, text=change(self.text), redacted=self.redacted and change(self.redacted))

    def __add__(self, ending: str) -> "Note":
        return self.changed(lambda text: text + ending)

    def about(self, model: str) -> "Note":
        """Return the note as a warning about the model with this title, which then starts its text."""
        return replace(self.changed(lambda text: f"{model}: {text}"), model=model)
