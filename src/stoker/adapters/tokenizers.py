"""Where tiktoken and SentencePiece keep what their tokens depend on."""

import sys
from typing import Any

from stoker.adapters.selftest import self_test


@self_test("tiktoken", "an encoding's definition")
def definition_test() -> bool:
    encoding = sys.modules["tiktoken"].Encoding(
        "test", pat_str=".", mergeable_ranks={b"a": 0}, special_tokens={"b": 1}
    )
    return definition_of(encoding) == (".", {b"a": 0}, {"b": 1})


def definition_of(encoding: Any) -> tuple[str, dict[bytes, int], dict[str, int]]:
    return encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens


@self_test("sentencepiece", "a processor's options")
def options_test() -> bool:
    make = sys.modules["sentencepiece"].SentencePieceProcessor
    return samples(make(enable_sampling=True)) and not samples(make())


def samples(processor: Any) -> bool:
    return bool(processor._enable_sampling)
