"""The exception for invalid user input, and lookups by name that raise it."""

import difflib
from collections.abc import Collection, Mapping

PLUGIN_HINT = "For a custom block, pass the --config that lists its file under `plugins`."


class InputError(ValueError):
    """An error that the user can correct. The message names the invalid input and the remedy."""


def format_suggestion(name: str, known_names: Collection[str]) -> str:
    """Return " Did you mean ...?" for the closest of `known_names` to `name`, or "" if none is."""
    matches = difflib.get_close_matches(name, known_names, n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def build_unknown_name_error(
    kind: str, name: str, known: Collection[str], hint: str = ""
) -> InputError:
    """Build the error for an unknown name, with the closest match as a suggestion.

    Args:
        kind: What `name` refers to, such as "class" or "--split".
        name: The name that was not found.
        known: The valid names.
        hint: A sentence to append to the message.
    """
    message = f"Unknown {kind} {name!r}.{format_suggestion(name, known)}"
    return InputError(f"{message} Known: {', '.join(known)}. {hint}".strip())


def get_registered[T](kind: str, name: str, registry: Mapping[str, T], hint: str = "") -> T:
    """Return `registry[name]`.

    Raises:
        InputError: If `name` is missing. See `build_unknown_name_error` for `kind` and `hint`.
    """
    if name not in registry:
        raise build_unknown_name_error(kind, name, registry, hint)
    return registry[name]
