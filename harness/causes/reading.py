"""Find each distinct failure in a log.

Regular expressions are too slow for every line of a large log. Searches for plain substrings ("needles") therefore pick
out the few lines on which the catalogue's patterns are tried. Those lines are grouped into failures, so that an error
and its consequences give a single finding.

In this module, `text` is the current piece of the log, `end` is the offset in `text` at which the current line ends,
and `number` is that line's number in the whole log.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

from harness.causes import decoding, known
from harness.causes.known import Cause
from harness.core.diagnosis import Finding
from harness.core.errors import Failure

_LOOKAHEAD = 1 << 16  # how many characters after a line are searched for the rest of its traceback
_LONGEST_LINE = 4000  # how many characters before a needle are searched for the start of its line
_MAX_PER_CAUSE = 20
_MAX_REPEATS = 10_000
_DELETE_DIGITS = dict.fromkeys(b"0123456789")
_KEEP_LETTERS = bytes(byte if bytes([byte]).isalpha() else ord(" ") for byte in range(256))
# These say how many of the following lines still belong to the same failure.
_NEARBY_LINES = 5  # after a logged error or a known cause
_MESSAGE_LINES = 12  # after an exception
_OPEN_MESSAGE_LINES = 400  # after a message that ends in a colon, and so only introduces the real error
_TRACEBACK = "Traceback (most recent call last)"
_CHAIN_MARKERS = ("The above exception was the direct cause", "During handling of the above exception")
_ERROR_MARKERS = (
    _TRACEBACK,
    *_CHAIN_MARKERS,
    "Error",
    "Exception",
    "ERROR",
    "error:",
    "[E",
    "[F]",
    "failure:",
    " failed",
)
_RAISED = re.compile(r"(?<![^\s\]])(?<!except )(?<!class )(?:\w+\.)*(?:[A-Z]\w*)?(?:(?<=\w)Error|Exception):(?: .*|$)")
_LOGGED = re.compile(
    r"\[[EF]\] |\[E:|\bERROR\b|\bError Code \d|(?:^|: )(?:fatal )?[Ee]rror: |\bfailure: |\b(?:Check|Assertion) failed"
    r"|\[ONNXRuntimeError\] :"
)
# The next two patterns match exceptions and logged errors that are usually consequences of the previous error.
_SECONDARY = re.compile(
    r"None|AssertionError|[Ff]ailed|[Cc]ould not|ONNXRuntimeError|non-zero exit status|compile error|nullptr"
)
_LOGGED_SECONDARY = re.compile(
    r"--- End node|Failed to (parse|create)|(Engine|Parsing|Building) [\w ]*(failed|created)"
)
# Source code in a log may quote an error message that was never raised.
_CODE = re.compile(r"\braise [\w.]+\(|\bwarnings\.warn\(| TRACE [A-Za-z_]+ ")
_LISTED_STRING = re.compile(r"[\s│❱>-]*\d+[\s│]{2,}f?[\"']")  # a numbered source line in a notebook's traceback
_GRAPH_BREAK_LOGGER = "__graph_breaks"  # a logger whose errors were caught, and only cost a graph break
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_CAUSE_BY_SYMPTOM = {"crash": "crash", "timeout": "timeout", "out_of_memory": "out-of-memory"}
_NOISE = re.compile(r"0x[0-9a-f]+|\d+")


def identity_of(finding: Finding) -> tuple[str, str, str | None]:
    """Return a key that is equal for two mentions of the same failure, whatever numbers and addresses they hold."""
    return finding.cause, _NOISE.sub("#", finding.summary), finding.place


@dataclass
class _FailureLines:
    """What has been seen in the lines of a single failure. Its cause is unknown if no line matches the catalogue."""

    until: int = 0  # the number of the last line that could still belong to the failure
    raised: bool = False  # whether an exception has been seen, and not just a logged error
    is_open: bool = False  # whether the last message ended in a colon, so that the real error is still to come
    first_error: Finding | None = None
    causes: set[str] = field(default_factory=set)
    held: dict[str, Finding] = field(default_factory=dict)  # findings that a later line may explain, by cause id

    def findings(self) -> Iterator[Finding]:
        """Yield the findings that could not be decided before the failure's last line.

        These are the held causes that no other cause explains, and the first error if its cause is unknown. The first
        error counts as unknown when every known cause is a mere consequence that came after it.
        """
        causes = known.causes()
        yield from (finding for name, finding in self.held.items() if not causes[name].is_explained_by(self.causes))
        error = self.first_error
        if error and all(causes[name].follows and self.held[name].line > error.line for name in self.causes):
            yield error


@dataclass
class Reading:
    """The result of reading a log: its findings in the order of their lines, and remarks on the log as a whole."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@cache
def _needles() -> dict[str, list[Cause]]:
    """Map each needle to the causes to try on a line that contains it. General signs of an error are needles too."""
    causes_by_needle: dict[str, list[Cause]] = {marker: [] for marker in _ERROR_MARKERS}
    for cause in known.causes().values():
        for pattern in () if cause.refines or cause.wrong_answer_from else cause.patterns:
            causes_by_needle.setdefault(pattern.needle, []).append(cause)
    return causes_by_needle


def _words(text: str) -> set[bytes]:
    """Return the distinct runs of ASCII letters in the text."""
    return set(text.encode("ascii", "replace").translate(_KEEP_LETTERS).split())


@cache
def _needle_words() -> dict[str, list[bytes]]:
    """Return the words of each needle. The longest come first, since they are the most likely to be absent."""
    return {needle: sorted(_words(needle), key=len, reverse=True) for needle in _needles()}


def _likely_needles(text: str) -> Iterator[tuple[str, list[Cause]]]:
    """Yield the needles whose words all occur in the text, each with its causes.

    A log has few distinct words, so this test saves hundreds of passes over the text.
    """
    vocabulary = b" ".join(_words(text))
    for needle, words in _needle_words().items():
        if all(word in vocabulary for word in words):
            yield needle, _needles()[needle]


@cache
def _exception_line(column: int) -> re.Pattern[str]:
    """Return a regex for the line that ends a traceback. `column` is the width of a logger's prefix on each line."""
    return re.compile(rf"^.{{{column}}}(?:[\w.<>]+\.)?(?!Traceback)([A-Z]\w*(?::.*)?)$", re.MULTILINE)


def _lines_after(text: str, end: int, count: int) -> list[str]:
    """Return up to `count` lines that follow the current line."""
    return text[end + 1 : end + 300 * count].split("\n", count)[:count]


def _last_frame(lines: list[str]) -> str | None:
    """Return `file:line` for the last frame of the first stack in these lines, or None if they hold no stack."""
    place = None
    lines_since_frame = 0
    for line in lines:
        frame = _FRAME.search(line)
        if frame:
            place = f"{frame[1]}:{frame[2]}"
        lines_since_frame = 0 if frame else lines_since_frame + 1
        if place and lines_since_frame > 2:
            break
    return place


def _finding_of(cause: Cause, blanks: dict[str, str], number: int, line: str) -> Finding:
    return Finding(
        cause=cause.id,
        line=number,
        summary=known.filled(cause.cause, blanks),
        fix=known.filled(cause.fix, blanks),
        message=line.strip()[:500],
        kind="slowdown" if cause.refines else cause.kind,
        tool=cause.tool,
        place=blanks.get("place") or None,
        source=cause.source,
    )


def _unknown_finding(number: int, message: str) -> Finding:
    message = message.strip()[:500]
    summary = f"An unknown failure: {message}"
    return Finding(cause=known.UNKNOWN, line=number, summary=summary, fix=known.UNKNOWN_FIX, message=message)


def _best_match(candidates: list[Cause], line: str) -> tuple[Cause | None, dict[str, str]]:
    """Return the first cause that matches the line and that no other match explains, with its blanks' values."""
    matches = {cause.id: (cause, blanks) for cause in candidates if (blanks := cause.match(line)) is not None}
    return next((pair for pair in matches.values() if not pair[0].is_explained_by(matches)), (None, {}))


def _refined(cause: Cause, blanks: dict[str, str], line: str, text: str, end: int) -> tuple[Cause, dict[str, str]]:
    """Return a more specific cause of a slowdown, if the next lines give any, and add its source line to the blanks."""
    after = _lines_after(text, end, 60)
    after = after[: next((index for index, next_line in enumerate(after) if cause.match(next_line) is not None), None)]
    reason = "\n".join([line, *(next_line for next_line in after[:6] if not _FRAME.search(next_line))])
    refinements = (entry for entry in known.causes().values() if entry.refines == cause.id)
    specific_causes = (entry for entry in refinements if entry.match(reason) is not None)
    return next(specific_causes, cause), blanks | {"place": blanks.get("place") or _last_frame(after) or ""}


class _Reader:
    """Collects findings from the pieces of a log. Call `read` for each piece in order, and then `finish`."""

    def __init__(self) -> None:
        self._findings: dict[tuple[str, str, str | None], Finding] = {}
        self._counts: Counter[str] = Counter()
        self._missing_context = {cause.needs for cause in known.causes().values() if cause.needs}
        self._failure = _FailureLines()
        self._lines_read = 0
        self._repeats: dict[str, Finding] = {}  # known failures, by their logged line without its digits
        self._chained_until = 0  # Up to this line number, an exception continues the current failure.

    def _add(self, finding: Finding) -> None:
        """Keep the finding, unless it is a duplicate or its cause has reached the limit."""
        if (identity := identity_of(finding)) not in self._findings:
            self._counts[finding.cause] += 1
            if self._counts[finding.cause] <= _MAX_PER_CAUSE:
                self._findings[identity] = finding

    def _start_failure(self) -> None:
        """Report what remains of the current failure, and begin the next failure."""
        for finding in self._failure.findings():
            self._add(finding)
        self._failure = _FailureLines()

    def _record_error(self, number: int, message: str, text: str, end: int, reach: int) -> None:
        """Record an error line, and extend the current failure by `reach` lines."""
        failure = self._failure
        failure.is_open = message.rstrip().endswith(":")
        failure.until = max(failure.until, number + (_OPEN_MESSAGE_LINES if failure.is_open else reach))
        if failure.first_error:
            return
        if failure.is_open:
            later = enumerate(_lines_after(text, end, _MESSAGE_LINES), number + 1)
            informative = (
                pair for pair in later if pair[1].strip()[-1:] not in ("", ":") and not _FRAME.search(pair[1])
            )
            number, message = next(informative, (number, message))
        failure.first_error = _unknown_finding(number, message)

    def _on_exception(self, number: int, message: str) -> None:
        """Start a new failure, unless the exception is chained to the current failure or repeats a logged error."""
        failure = self._failure
        repeats = not failure.raised and (not failure.causes or _SECONDARY.search(message))
        if number > self._chained_until and not (number <= failure.until and (failure.is_open or repeats)):
            self._start_failure()
        self._failure.raised = True

    def _on_traceback(self, number: int, line: str, text: str, end: int) -> None:
        """Handle the first line of a traceback, by looking ahead for the exception that ends it."""
        limit = text.find(f"{_TRACEBACK}:\n", end, end + _LOOKAHEAD)
        limit = end + _LOOKAHEAD if limit < 0 else limit + len(_TRACEBACK) + 1
        # A notebook's traceback has no colon after its heading, and no logger's prefix on its lines.
        column = line.index(_TRACEBACK) if f"{_TRACEBACK}:" in line else 0
        exception = _exception_line(column).search(text, end, limit)
        self._failure.is_open = False
        self._on_exception(number, exception[1] if exception else "")
        if exception:
            number += text.count("\n", end, exception.start())
            self._record_error(number, exception[1], text, exception.end(), _MESSAGE_LINES)
            self._chained_until = number  # The exception's line is read again later, and must not start a new failure.
        else:
            self._record_error(number, "a traceback whose exception's line is missing", text, end, _OPEN_MESSAGE_LINES)

    def _assign_to_failure(self, number: int, line: str, text: str, end: int) -> None:
        """Decide whether this line continues the current failure or starts a new failure."""
        if any(link in line for link in _CHAIN_MARKERS):
            self._chained_until = number + _NEARBY_LINES
        elif raised := _RAISED.search(line):
            self._on_exception(number, raised[0])
            self._record_error(number, raised[0], text, end, _MESSAGE_LINES)
        elif _TRACEBACK in line:
            self._on_traceback(number, line, text, end)
        elif (logged := _LOGGED.search(line)) and "Warning" not in line[: logged.start()]:
            until = self._failure.until
            if number > until + (_OPEN_MESSAGE_LINES if until and _LOGGED_SECONDARY.search(line) else 0):
                self._start_failure()
            self._record_error(number, line[logged.start() :].lstrip(": "), text, end, _NEARBY_LINES)

    def _note_cause(self, number: int, finding: Finding) -> bool:
        """Add the finding's cause to the current failure, and return whether the finding can be reported at once.

        A finding is held back if a later line may still explain it.
        """
        if number > self._failure.until:
            self._start_failure()
        failure, cause = self._failure, known.causes()[finding.cause]
        failure.causes.add(cause.id)
        failure.until = max(failure.until, number + _NEARBY_LINES)
        if cause.follows or cause.gives_way_to:
            failure.held.setdefault(cause.id, finding)
        return cause.id not in failure.held

    def _read_line(self, number: int, line: str, candidates: list[Cause], text: str, end: int) -> None:
        """Try the candidate causes on a line that contains a needle, and record the result."""
        without_digits = line.translate(_DELETE_DIGITS)
        if without_digits in self._repeats:  # Matching every line in a flood of repeats would take minutes.
            self._note_cause(number, self._repeats[without_digits])
            return
        if _CODE.search(line) or _LISTED_STRING.match(line):
            return
        if _GRAPH_BREAK_LOGGER in line:
            candidates = [cause for cause in candidates if cause.kind != "failure"]
        cause, blanks = _best_match([cause for cause in candidates if cause.needs not in self._missing_context], line)
        if (cause is None or cause.kind == "failure") and _GRAPH_BREAK_LOGGER not in line:
            self._assign_to_failure(number, line, text, end)
        if cause is None:
            return
        if cause.kind == "slowdown":
            cause, blanks = _refined(cause, blanks, line, text, end)
        finding = _finding_of(cause, blanks, number, line)
        if finding.kind == "failure" and len(self._repeats) < _MAX_REPEATS and not _RAISED.search(line):
            self._repeats[without_digits] = finding
        if finding.kind != "failure" or self._note_cause(number, finding):
            self._add(finding)

    def read(self, text: str, size: int) -> None:
        """Read the first `size` characters. The rest of `text` is only for looking ahead."""
        self._missing_context = {needed for needed in self._missing_context if needed not in text}
        hits: dict[int, list[Cause]] = {}  # the causes to try on a line, by the offset at which the line starts
        for needle, causes in _likely_needles(text):
            at = text.find(needle, 0, size)
            while at >= 0:
                floor = max(at - _LONGEST_LINE, 0)
                start = max(text.rfind("\n", floor, at), floor - 1) + 1
                hits.setdefault(start, []).extend(causes)
                if causes and all(cause.kind == "notice" for cause in causes):
                    break
                at = text.find(needle, text.find("\n", at, size) + 1 or size, size)
        order = {name: rank for rank, name in enumerate(known.causes())}
        number = self._lines_read + 1
        counted_to = 0
        for start in sorted(hits):
            number += text.count("\n", counted_to, start)
            counted_to = start
            end = text.find("\n", start)
            end = len(text) if end < 0 else end
            line = text[start : min(end, start + 2 * _LONGEST_LINE)]
            self._read_line(number, line, sorted(hits[start], key=lambda cause: order[cause.id]), text, end)
        self._lines_read += text.count("\n", 0, size)

    def finish(self) -> Reading:
        self._start_failure()
        ordered = sorted(self._findings.values(), key=lambda finding: finding.line)
        findings = [finding for finding in ordered if finding.kind != "notice"]
        notes = [finding.summary for finding in ordered if finding.kind == "notice" and not findings]
        over_limit = (name for name, count in self._counts.items() if count > _MAX_PER_CAUSE)
        notes += (f"Only the first {_MAX_PER_CAUSE} findings of {name} are listed." for name in over_limit)
        return Reading(findings, notes)


def _with_lookahead(pieces: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yield each piece with the start of the next piece appended, together with the piece's own length."""
    previous = ""
    for piece in pieces:
        yield previous + piece[:_LOOKAHEAD], len(previous)
        previous = piece
    yield previous, len(previous)


def read(pieces: Iterable[str]) -> Reading:
    """Return the findings of a log, given as pieces of plain text."""
    reader = _Reader()
    for text, size in _with_lookahead(pieces):
        reader.read(text, size)
    return reader.finish()


def cause_of(error: str) -> Finding:
    """Return the cause of a single failure, from its traceback or its message. A known cause is preferred."""
    failures = [finding for finding in read([decoding.plain(error)]).findings if finding.kind == "failure"]
    lines = error.strip().splitlines() or [""]
    return next(
        (finding for finding in failures if finding.cause != known.UNKNOWN),
        next(iter(failures), _unknown_finding(1, lines[0])),
    )


def cause_of_failure(failure: Failure) -> Finding:
    """Return the cause of a worker's failure. If it left no traceback, its symptom alone gives the cause."""
    if failure.raised or failure.symptom not in _CAUSE_BY_SYMPTOM:
        return cause_of(failure.trace)
    cause = known.causes()[_CAUSE_BY_SYMPTOM[failure.symptom]]
    return Finding(cause=cause.id, line=1, summary=cause.cause, fix=cause.fix, message=failure.reason)
