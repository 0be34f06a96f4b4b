"""Hugging Face's `tokenizers`."""

import json
from functools import partial
from typing import Any

import xxhash

from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.libraries.conditions import refuse_own_methods
from stoker.ops.objects import Slow, objects


def pipeline_state(tokenizer: Any) -> tuple[object, ...]:
    """All but padding, truncation and `encode_special_tokens`, which transformers keeps setting."""
    model = tokenizer.model
    if getattr(model, "dropout", None):
        raise Unsupported("the tokenizer drops merges at random")
    if getattr(model, "alpha", None) is not None:
        raise Unsupported("the tokenizer samples its tokens at random")
    steps = (
        _state_of(tokenizer, name) for name in ("normalizer", "pre_tokenizer", "post_processor")
    )
    return _added_count(tokenizer), *steps, Slow(_digest, tokenizer)


def _state_of(tokenizer: Any, name: str) -> bytes:
    part = getattr(tokenizer, name)
    try:
        return b"null" if part is None else bytes(part.__getstate__())
    except Exception as error:
        raise Unsupported(f"the tokenizer's {name} is written in Python") from error


def _added_count(tokenizer: Any) -> int:
    """Adding a token that the model already has leaves the vocabulary's size as it was."""
    return len(tokenizer.get_added_tokens_decoder())


def _digest(tokenizer: Any) -> str:
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    digest = xxhash.xxh3_128(repr([(n, token.__getstate__()) for n, token in added]).encode())
    digest.update(_state_of(tokenizer, "model") + _state_of(tokenizer, "decoder"))
    return digest.hexdigest()


def _state(tokenizer: Any) -> tuple[object, ...]:
    refuse_own_methods(tokenizer)
    options = tokenizer.padding, tokenizer.truncation, tokenizer.encode_special_tokens
    return *options, *pipeline_state(tokenizer)


def _split(encoding: Any) -> bytes:
    text: bytes = encoding.__getstate__()
    if encoding.n_sequences < 2:
        return text
    # The ranges of a pair are written in the order of a hash table, which differs each time.
    return json.dumps(json.loads(text), sort_keys=True).encode()


def _join(cls: Any, text: bytes) -> Any:
    encoding = cls()
    encoding.__setstate__(text)
    return encoding


TOKENIZER = objects("tokenizers.Tokenizer", state=_state)
ENCODING = objects("tokenizers.Encoding", split=_split, join=_join)
method = partial(op.method, TOKENIZER)

_OPTIONS = "is_pretokenized=False, add_special_tokens=False"
method(
    "encode",
    "backend, sentence, 'a dog'",
    f"backend, sequence=sentence, pair=None, {_OPTIONS}",
    decodes=True,
)
method("encode_batch", f"backend, [sentence, 'a'], {_OPTIONS}", decodes=True)
method("decode", "backend, numbers, False", "backend, ids=numbers, skip_special_tokens=True")
method("token_to_id", "backend, 'cat'")
method("id_to_token", "backend, count")
method("get_vocab_size", "backend, False", "backend, with_added_tokens=True")

_ONE = "backend.encode(sentence, 'a dog')"
op.method(ENCODING, "__len__", _ONE)
op.method(ENCODING, "token_to_chars token_to_word token_to_sequence", f"{_ONE}, 1")
op.method(
    ENCODING,
    "char_to_token char_to_word word_to_tokens word_to_chars",
    *(f"{_ONE}, 0, 1", f"{_ONE}, 0, sequence_index=0"),
)
# Each of these is a new list.
op.attribute(
    ENCODING,
    "ids type_ids tokens offsets attention_mask special_tokens_mask word_ids sequence_ids "
    "n_sequences overflowing",
    _ONE,
    aliases=False,
)
