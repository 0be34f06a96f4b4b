"""The options of a script's command line that can change a value."""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.adapters.cpython import actions_of
from stoker.memory.ranks import ranks_on_host


@dataclass(frozen=True)
class Flag:
    prefix: str  # what comes before a value, such as "--workers " or "data.workers="
    given: str | None = None  # how the command line has it now
    is_switch: bool = False  # it takes no value, and means True
    choices: Iterable[Any] | None = None

    def takes(self, value: object) -> bool:
        if self.is_switch:
            return value is True
        return type(value) is int and (self.choices is None or value in self.choices)

    def spelled(self, value: object) -> str:
        return self.prefix.strip() if self.is_switch else f"{self.prefix}{value}"


class CommandLine:
    def __init__(self) -> None:
        # By `dest`: the flag, its value, and the namespace that holds it.
        self._parsed: dict[str, tuple[Flag | None, object, object]] = {}
        self._left_over: list[str] | None = None

    def watch_argparse(self) -> None:
        """For the rest of the process, which ends with the doctor's report."""
        parser: Any = argparse.ArgumentParser
        namespace: Any = argparse.Namespace
        parser.parse_known_args = self._noting_parse(parser.parse_known_args)
        namespace.__setattr__ = self._noting_store(namespace.__setattr__)

    def flag_for(self, name: str, value: object) -> Flag | None:
        """The option that has given this value to something of this name."""
        if name in self._parsed:
            flag, parsed, _ = self._parsed[name]
            return flag if type(parsed) is type(value) and parsed == value else None
        # With another parser, only the words are known. A script may divide a number by its ranks.
        if type(value) is not int or ranks_on_host() > 1:
            return None
        dashes = name.replace("_", "[-_]")
        pattern = rf"(?<!\S)((?:--(?:\S+\.)?{dashes}[ =])|(?:(?:\S+\.)?{dashes}=)){value}(?!\S)"
        found = list(re.finditer(pattern, " ".join(sys.argv[1:])))
        return Flag(found[0][1], found[0][0]) if len(found) == 1 else None

    def _noting_parse(self, parse: Callable[..., Any]) -> Callable[..., Any]:
        def parse_known_args(parser: Any, args: Any = None, *more: Any, **keywords: Any) -> Any:
            words = sys.argv[1:] if args is None else list(args)
            namespace, rest = parse(parser, None if args is None else words, *more, **keywords)
            if args is None or self._is_command_line(words):
                self._left_over = list(rest)
                for action in actions_of(parser):
                    if action.option_strings and hasattr(namespace, action.dest):
                        value = getattr(namespace, action.dest)
                        flag = _flag_of(action, value, words, parser)
                        self._parsed[action.dest] = flag, value, namespace
            return namespace, rest

        return parse_known_args

    def _noting_store(self, store: Callable[..., None]) -> Callable[..., None]:
        def __setattr__(namespace: object, name: str, value: object) -> None:
            # The flag has no effect once the script has overwritten its value.
            if name in self._parsed and self._parsed[name][2] is namespace:
                self._parsed[name] = None, None, None
            store(namespace, name, value)

        return __setattr__

    def _is_command_line(self, words: Sequence[str]) -> bool:
        """Scripts also parse lists of their own, and what a first parser has left over."""
        return words == self._left_over or (bool(words) and set(words) <= set(sys.argv[1:]))


def _flag_of(action: argparse.Action, value: object, words: list[str], parser: Any) -> Flag | None:
    names = action.option_strings
    name = next((each for each in names if each.startswith("--")), names[0])
    given = [word for word in words if word.partition("=")[0] in names]
    if given and action.type is int:
        name, equals, _ = given[-1].partition("=")
        return Flag(name + (equals or " "), f"{name}{equals or ' '}{value}", False, action.choices)
    # Words that are added at the end would go to a subcommand, or be handed on.
    takes_rest = any(a.nargs in (argparse.PARSER, argparse.REMAINDER) for a in actions_of(parser))
    if given or takes_rest or not (action.type is int or action.const is True):
        return None
    return Flag(f"{name} ", None, action.const is True, action.choices)
