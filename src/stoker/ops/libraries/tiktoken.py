"""tiktoken. `get_encoding` has no record, as it may download."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import xxhash

from stoker.adapters.tokenizers import definition_of, definition_test
from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.libraries.conditions import refuse_own_methods
from stoker.ops.objects import objects

# An encoding's native part is built once from its definition, and cannot be changed.
_DIGESTS: "WeakKeyDictionary[Any, str]" = WeakKeyDictionary()


def _state(encoding: Any) -> tuple[object, ...]:
    if definition_test.failure:
        raise Unsupported(definition_test.failure)
    refuse_own_methods(encoding)
    if encoding not in _DIGESTS:
        _DIGESTS[encoding] = xxhash.xxh3_128_hexdigest(repr(definition_of(encoding)).encode())
    return _DIGESTS[encoding], encoding.name, encoding.n_vocab, len(encoding.special_tokens_set)


ENCODING = objects("tiktoken.Encoding", state=_state)
method = partial(op.method, ENCODING)

_SPECIAL = "allowed_special={'<|endoftext|>'}, disallowed_special=()"
method("encode", "byte_pairs, sentence", f"byte_pairs, text=sentence, {_SPECIAL}", decodes=True)
method("encode_ordinary", "byte_pairs, sentence", "byte_pairs, text=sentence", decodes=True)
method("encode_single_token", "byte_pairs, sentence[0]")
method("decode", "byte_pairs, numbers, 'strict'", "byte_pairs, tokens=numbers, errors='ignore'")
method("decode_bytes", "byte_pairs, numbers")
method("decode_single_token_bytes", "byte_pairs, count")
op.attribute(ENCODING, "name n_vocab max_token_value eot_token", "byte_pairs")
