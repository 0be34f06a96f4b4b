"""transformers' fast tokenizers, from version 5, and what they return."""

from functools import partial
from typing import Any

from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.libraries.conditions import argument_is, refuse_own_methods, versions
from stoker.ops.libraries.tokenizers import pipeline_state
from stoker.ops.objects import objects
from stoker.state.kinds import per_class

_MODULE = "transformers.tokenization_utils_tokenizers"
_SETTINGS = (
    *("padding_side", "truncation_side", "model_max_length", "model_input_names"),
    *("split_special_tokens", "pad_token_type_id", "clean_up_tokenization_spaces"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    *("special_tokens_map", "extra_special_tokens"),
)
# What a model's class may define without changing any method that is recorded here.
_HARMLESS = {
    *("__init__", "model", "slow_tokenizer_class", "save_vocabulary", "mask_token", "vocab_size"),
    *("get_special_tokens_mask", "convert_to_native_format", "convert_from_spm_model"),
}


@per_class
def _own_method(cls: type) -> str | None:
    """A few models tokenize in their own way, with state of their own such as a language."""
    names = [base.__module__ for base in cls.__mro__]
    base = cls.__mro__[names.index(_MODULE)]
    for each in cls.__mro__[: names.index(_MODULE)]:
        for name, member in vars(each).items():
            overrides = hasattr(base, name) or name.startswith("_switch_to_")
            if (
                overrides
                and name not in _HARMLESS
                and (callable(member) or type(member) is property)
            ):
                return name
    return None


def _state(tokenizer: Any) -> tuple[object, ...]:
    if name := _own_method(type(tokenizer)):
        raise Unsupported(f"{type(tokenizer).__name__} has its own {name}")
    refuse_own_methods(tokenizer)
    # CLIP's tokenizer replaces that one, and its `decode` then has no record.
    refuse_own_methods(tokenizer.backend_tokenizer, but="decode")
    settings = repr([getattr(tokenizer, name, None) for name in _SETTINGS])
    return settings, *pipeline_state(tokenizer.backend_tokenizer)


def _split(batch: Any) -> tuple[object, ...]:
    if any(not name.startswith("_") for name in vars(batch).keys() - {"data"}):
        raise Unsupported("the BatchEncoding has been given an attribute")
    return batch.data, batch.n_sequences, batch.encodings


def _join(cls: Any, parts: Any) -> Any:
    data, n_sequences, encodings = parts
    return cls(data, encodings, n_sequences=n_sequences)


def _is_special_token(tokenizer: Any, name: str) -> bool:
    return name.removesuffix("_id") in tokenizer.SPECIAL_TOKENS_ATTRIBUTES


TOKENIZER = objects(f"{_MODULE}.TokenizersBackend", state=_state)
BATCH = objects("transformers.tokenization_utils_base.BatchEncoding", split=_split, join=_join)
_VERSION = versions("tokenizers")
method = partial(op.method, TOKENIZER, settings=_VERSION)
encoder = partial(method, decodes=True, when=argument_is(None, "return_tensors", None, "pt", "np"))

_LENGTH = "padding='max_length', truncation=True, max_length=12, stride=0, padding_side='left'"
_INPUT = "add_special_tokens=False, is_split_into_words=False, split_special_tokens=True"
encoder(
    "__call__",
    f"tokenizer, sentence, 'a dog', {_LENGTH}, return_tensors='pt'",
    f"tokenizer, text=[sentence], text_pair=None, {_INPUT}, pad_to_multiple_of=None, verbose=False",
    "tokenizer, sentence, text_target='a dog', text_pair_target=None, return_tensors='np'",
    "tokenizer, sentence, return_token_type_ids=True, return_attention_mask=True, "
    "return_overflowing_tokens=True, return_special_tokens_mask=True, return_length=True, "
    "return_offsets_mapping=True, truncation=True, max_length=4",
)
encoder(
    "encode",
    f"tokenizer, sentence, 'a dog', True, {_LENGTH}, return_tensors='pt'",
    f"tokenizer, text=sentence, text_pair=None, {_INPUT}, verbose=False",
)
encoder(
    "tokenize",
    "tokenizer, sentence, 'a dog'",
    "tokenizer, text=sentence, pair=None, add_special_tokens=True, is_split_into_words=False",
)
_DECODE = "skip_special_tokens=True, clean_up_tokenization_spaces=False"
method(
    "decode",
    "tokenizer, numbers, True",
    f"tokenizer, token_ids=numbers, {_DECODE}",
    when=lambda tokenizer, *_, **__: "decode" not in vars(tokenizer.backend_tokenizer),
)
method("convert_tokens_to_ids", "tokenizer, sentence.split()", "tokenizer, tokens='cat'")
method(
    "convert_ids_to_tokens",
    *("tokenizer, numbers, True", "tokenizer, ids=count, skip_special_tokens=False"),
)
method("num_special_tokens_to_add", "tokenizer, True", "tokenizer, pair=False")
method("__len__", "tokenizer")
op.attribute(
    TOKENIZER,
    "model_max_length padding_side truncation_side model_input_names pad_token_type_id is_fast "
    "vocab_size all_special_tokens all_special_ids",
    "tokenizer",
)
op.attribute(
    TOKENIZER, "*", "tokenizer, 'pad_token_id'", "tokenizer, 'sep_token'", when=_is_special_token
)

_ONE = "tokenizer(sentence)"
entries = partial(op.method, BATCH, aliases=True)
entries("__getitem__", f"{_ONE}, 'input_ids'", f"{_ONE}, 0")
entries("get", f"{_ONE}, 'input_ids', None", f"{_ONE}, 'labels', default=0")
entries("keys values items __iter__", _ONE)
entries("pop", f"{_ONE}, 'input_ids', None", writes=True)
entries("__setitem__", f"{_ONE}, 'labels', numbers", writes=True)
entries("__delitem__", f"{_ONE}, 'input_ids'", writes=True)
entries("update", f"{_ONE}, mapping, **mapping", writes=True)
op.method(BATCH, "__len__", _ONE)
op.method(BATCH, "__contains__", f"{_ONE}, 'labels'")
op.method(BATCH, "tokens word_ids sequence_ids", f"{_ONE}, 0", f"{_ONE}, batch_index=0")
op.method(BATCH, "token_to_word token_to_chars token_to_sequence", f"{_ONE}, 0, 1")
op.method(
    BATCH,
    "char_to_token char_to_word word_to_tokens word_to_chars",
    *(f"{_ONE}, 0, 0, 0", f"{_ONE}, 0, sequence_index=0"),
)
op.attribute(BATCH, "data encodings n_sequences is_fast", _ONE)
op.attribute(
    BATCH,
    "*",
    f"{_ONE}, 'input_ids'",
    when=lambda batch, name: name in batch.data and not hasattr(type(batch), name),
)
