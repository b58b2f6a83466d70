"""Choose a checkpoint's weights for a network, and load either all of them or none.

A file may hold several sets of weights (raw and averaged, last and best), each under any prefix. The set to use is
chosen by its keys and its name. If those leave several different sets, the file is refused.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from harness.core.errors import BadInput, first_few
from harness.data.checkpoints import Checkpoint, State

COUNTER = "num_batches_tracked"  # batch norm's counter, which eval mode ignores and old checkpoints lack

# DataParallel, torch.compile, FSDP and activation checkpointing insert these names into a key, at any depth.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_USUAL_WORDS = {"model", "net", "network", "state", "dict", "weights", "params"}

Shapes = Mapping[str, tuple[int, ...]]
IsIgnored = Callable[[str, torch.Tensor], bool]  # a test for saved tensors that the model does not need

# Training code saves these among the weights: the class weights of a loss, and the counters of a moving average.
_TRAINING_ONLY = re.compile(r"([^.]*_)?(loss|criterion)(_[^.]*)?\..*|n_averaged|num_updates|steps?|initted")


class WeightsMismatch(BadInput):
    """The tensors have other keys or shapes than the model's."""


class Candidate(NamedTuple):
    """A set of tensors in a checkpoint that may be the model's weights."""

    place: str  # the dotted keys that lead to the set, followed by the prefix of its tensors
    state: State
    left_out: Sequence[str] = ()  # the keys of neighbouring tensors that are not loaded


def _unwrapped(keys: Collection[str]) -> dict[str, str]:
    """Map each key, with the names of wrappers such as DataParallel removed, to the original key.

    The wrappers' names stay if removing them would make two keys equal. Batch norm counters are left out.
    """
    key_by_name = {_WRAPPER.sub("", key): key for key in keys}
    key_by_name = key_by_name if len(key_by_name) == len(keys) else {key: key for key in keys}
    return {name: key for name, key in key_by_name.items() if not name.endswith(COUNTER)}


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """Yield every way to split a key at a dot into a prefix and the rest, starting with the empty prefix."""
    starts = (0, *(dot.end() for dot in re.finditer(r"\.", key)))
    return ((key[:start], key[start:]) for start in starts)


def _candidate_under(place: str, state: State, prefix: str, model_keys: dict[str, str]) -> Candidate:
    """Return the tensors of `state` that have this prefix, renamed to the model's keys.

    `model_keys` maps a name without the prefix to the model's key for that tensor.
    """
    names = _unwrapped(state)
    inner = {name.removeprefix(prefix): state[key] for name, key in names.items() if name.startswith(prefix)}
    left_out = [key for name, key in names.items() if not name.startswith(prefix)]
    renamed = {model_keys.get(name, name): value for name, value in inner.items()}
    return Candidate(f"{place}.{prefix}".strip("."), renamed, left_out)


def largest(checkpoint: Checkpoint) -> list[Candidate]:
    """Return the sets that have over half as many tensors as the largest set.

    They are the fallback when no set has the model's keys.
    """
    largest_size = max(map(len, checkpoint.states.values()))
    return [
        _candidate_under(place, state, "", {})
        for place, state in checkpoint.states.items()
        if 2 * len(state) > largest_size
    ]


def _find_candidates(checkpoint: Checkpoint, keys: Collection[str]) -> list[Candidate]:
    """Return each set, or prefix within a set, that has over half as many of the model's `keys` as the best match.

    The candidates' tensors are renamed to the model's keys.
    """
    model_keys = _unwrapped(keys)
    # The model's own keys have a prefix if the model wraps the network that was saved.
    model_prefixes = [
        prefix
        for prefix, _ in _splits(next(iter(model_keys), ""))
        if all(name.startswith(prefix) for name in model_keys)
    ]
    saved = [
        (place, prefix, rest)
        for place, state in checkpoint.states.items()
        for name in _unwrapped(state)
        for prefix, rest in _splits(name)
    ]
    best: list[Candidate] = []
    best_count = 0
    for model_prefix in model_prefixes:
        inner = {name.removeprefix(model_prefix): key for name, key in model_keys.items()}
        counts = Counter((place, prefix) for place, prefix, rest in saved if rest in inner)
        if (top_count := max(counts.values(), default=0)) > best_count:
            locations = (location for location, count in counts.items() if 2 * count > top_count)
            best, best_count = (
                [_candidate_under(place, checkpoint.states[place], prefix, inner) for place, prefix in locations],
                top_count,
            )
    return best or largest(checkpoint)


def _words(text: str) -> set[str]:
    """Split a name in snake case, camel case or dotted form into lower-case words."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)}


def _qualities(place: str) -> set[str]:
    """Return the qualities that the name of a set claims: "averaged", "best", both or neither."""
    words = _words(place)
    qualities = words & {"best"}
    if words & _AVERAGE_WORDS and "online" not in words:  # ema_pytorch keeps the raw weights beside their average.
        qualities.add("averaged")
    return qualities


def _has_usual_name(candidate: Candidate) -> bool:
    words = _words(candidate.place.rpartition(".")[2])
    return bool(words) and words <= _USUAL_WORDS


def _preferred(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates that no other candidate outranks.

    Averaged weights outrank raw weights, and the best outrank the last. If no name claims either quality, a usual name
    such as `model` wins.
    """
    top = [
        candidate
        for candidate in candidates
        if not any(_qualities(candidate.place) < _qualities(rival.place) for rival in candidates)
    ]
    if any(_qualities(candidate.place) for candidate in top):
        return top
    return [candidate for candidate in top if _has_usual_name(candidate)] or top


def _ambiguity_error(checkpoint: Checkpoint, candidates: Sequence[Candidate]) -> BadInput:
    places = first_few([repr(candidate.place) for candidate in candidates])
    return BadInput(
        f"{checkpoint.file} holds several sets of weights for this model ({places}); save the one you want by itself"
    )


def _are_equal(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(
        value.equal(second[key].to(value.dtype)) for key, value in first.items()
    )


def choose(checkpoint: Checkpoint, candidates: Sequence[Candidate]) -> State:
    """Return the weights of the preferred candidate, and describe the choice in `checkpoint.note`.

    Raise `BadInput` if equally preferred candidates hold different weights.
    """
    chosen, *rivals = top = _preferred(candidates)
    if not all(_are_equal(chosen.state, rival.state) for rival in rivals):
        raise _ambiguity_error(checkpoint, top)
    sentences = [f"Of the file's weights, those under {chosen.place!r} are used."] if chosen.place else []
    if chosen.left_out:
        sentences.append(
            f"The tensors beside them, such as {chosen.left_out[0]}, are not the model's and were left out."
        )
    places = [*checkpoint.states, *(key.partition(".")[0] for key in chosen.left_out if "." in key)]
    if better_place := next((place for place in places if _qualities(place) - _qualities(chosen.place)), None):
        sentences.append(f"The weights under {better_place!r} were not used, since they do not fully fit the model.")
    checkpoint.note = " ".join(sentences) or None
    return chosen.state


def shapes_of(state: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor by its key, without the batch norm counters."""
    return {key: tuple(value.shape) for key, value in state.items() if not key.endswith(COUNTER)}


def describe_mismatch(problems: Mapping[str, Sequence[str]]) -> str:
    """Summarise the keys that have each problem, as in `2 missing (a, b); 1 unexpected (c)`."""
    return "; ".join(f"{len(keys)} {what} ({first_few(keys)})" for what, keys in problems.items() if keys)


def require(state: State, shapes: Shapes, ignore: IsIgnored | None = None) -> State:
    """Return the state without the tensors to `ignore`.

    Raise `WeightsMismatch` unless the rest has exactly `shapes`.
    """
    state = {key: value for key, value in state.items() if not (ignore and ignore(key, value))}
    saved = shapes_of(state)
    problems = {
        "missing": [f"{key} {shape}" for key, shape in shapes.items() if key not in saved],
        "unexpected": [f"{key} {shape}" for key, shape in saved.items() if key not in shapes],
        "of the wrong shape": [
            f"{key} is {saved[key]}, not {shape}" for key, shape in shapes.items() if saved.get(key, shape) != shape
        ],
    }
    if any(problems.values()):
        raise WeightsMismatch(describe_mismatch(problems))
    return state


def _without_training_tensors(candidate: Candidate, keys: Collection[str]) -> Candidate:
    """Return the candidate without the tensors that the model lacks and that only training uses."""
    extra = [key for key in candidate.state if key not in keys and _TRAINING_ONLY.fullmatch(key)]
    state = {key: value for key, value in candidate.state.items() if key not in extra}
    return Candidate(candidate.place, state, [*candidate.left_out, *extra])


def matching_state(checkpoint: Checkpoint, keys: Collection[str], check: Callable[[State], State]) -> State:
    """Return the checkpoint's weights for a model with these keys, with floating-point tensors in float32.

    `check` receives each candidate's tensors. It returns the tensors to load, or raises `WeightsMismatch`, usually by
    calling `require`.
    """
    fits = []
    mismatches = []
    for candidate in (
        _without_training_tensors(raw_candidate, keys) for raw_candidate in _find_candidates(checkpoint, keys)
    ):
        try:
            fits.append(candidate._replace(state=check(candidate.state)))
        except WeightsMismatch as error:
            mismatches.append((sum(key in keys for key in candidate.state), candidate.place, error))
    if not fits:
        _, place, cause = max(mismatches, key=lambda mismatch: mismatch[0])
        where = f"{checkpoint.file}, under {place!r}," if place else checkpoint.file
        raise WeightsMismatch(f"the tensors in {where} do not fit this model: {cause}")
    return {
        key: value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True).contiguous()
        for key, value in choose(checkpoint, fits).items()
    }


def state_for(network: nn.Module, checkpoint: Checkpoint, ignore: IsIgnored | None = None) -> State:
    """Return the checkpoint's weights for this network, under the network's keys."""
    network_state = network.state_dict(keep_vars=True)

    def check(state: State) -> State:
        saved_by_id = {id(network_state[key]): value for key, value in state.items() if key in network_state}
        # Tied weights have several keys in the network, and may be saved under only one of those keys.
        tied = {key: saved_by_id[id(value)] for key, value in network_state.items() if id(value) in saved_by_id}
        return require(tied | state, shapes_of(network_state), ignore)

    return matching_state(checkpoint, network_state, check)


def load(network: nn.Module, checkpoint: Checkpoint, ignore: IsIgnored | None = None) -> None:
    network.load_state_dict(network.state_dict() | state_for(network, checkpoint, ignore))


def _class_count(saved: Shapes, two: Shapes, three: Shapes) -> int | None:
    """Infer the number of classes from the saved shapes, given the network's shapes for two and for three classes.

    Return None if no saved tensor has an axis that depends on the number of classes.
    """
    for key, shape in two.items():
        for length_for_two, length_for_three, actual in zip(shape, three[key], saved.get(key, ()), strict=False):
            if (
                length_for_two != length_for_three
                and (classes := 2 + (actual - length_for_two) // (length_for_three - length_for_two)) > 0
            ):
                return classes
    return None


def classes_in(checkpoint: Checkpoint, make: Callable[[int], nn.Module], requested: int | None) -> int | None:
    """Return how many classes the checkpoint was trained for, or `requested` if its shapes do not show that.

    The count is read from the axis whose length differs between `make(2)` and `make(3)`. Raise `BadInput` if it
    contradicts `requested`.
    """
    two, three = (shapes_of(make(classes).state_dict()) for classes in (2, 3))

    def matching_shapes(candidate: Candidate) -> int:
        return sum(two.get(key) == three.get(key) == shape for key, shape in shapes_of(candidate.state).items())

    candidates = _find_candidates(checkpoint, two)
    best_count = max(map(matching_shapes, candidates))
    closest = _preferred([candidate for candidate in candidates if matching_shapes(candidate) == best_count])
    counts = {count for candidate in closest if (count := _class_count(shapes_of(candidate.state), two, three))}
    if not counts or requested in counts:
        return requested
    if len(counts) > 1:
        raise _ambiguity_error(checkpoint, closest)
    if requested is not None:
        raise BadInput(f"{checkpoint.file} has {counts.pop()} classes, but --classes says {requested}")
    return counts.pop()


def names_for(classes: int, *name_lists: Sequence[str] | None) -> list[str]:
    """Return the first of `name_lists` that has a name for each class, or else the classes' indices as text."""
    return next(
        (list(names) for names in name_lists if names and len(names) == classes), list(map(str, range(classes)))
    )
