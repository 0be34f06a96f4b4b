"""SentencePiece. It samples with a generator of its own, so no record allows sampling."""

from functools import partial
from typing import Any

import xxhash

from stoker.adapters.tokenizers import options_test, samples
from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.libraries.conditions import all_of, argument_is, refuse_own_methods
from stoker.ops.objects import Slow, objects
from stoker.state.kinds import ATOMS


def _state(processor: Any) -> tuple[object, ...]:
    if options_test.failure:
        raise Unsupported(options_test.failure)
    if samples(processor):
        raise Unsupported("the tokenizer samples its tokens at random")
    refuse_own_methods(processor)
    options = [item for item in vars(processor).items() if type(item[1]) in (*ATOMS, type)]
    # In earlier versions, only a trial shows what `set_encode_extra_options` has set.
    trial = processor.encode("a b \U0010fffd", out_type=str)
    return repr(options), trial, len(processor), Slow(_digest, processor)


def _digest(processor: Any) -> str:
    return xxhash.xxh3_128_hexdigest(processor.serialized_model_proto())


PROCESSOR = objects("sentencepiece.SentencePieceProcessor", state=_state)
method = partial(op.method, PROCESSOR)
_IS_PLAIN = all_of(
    argument_is(None, "enable_sampling", None, False),
    argument_is(None, "out_type", None, int, str),
    argument_is(None, "return_type", None, int, str),
)
encoder = partial(method, decodes=True, when=_IS_PLAIN)

_ENDS = "pieces, input=sentence, add_bos=True, add_eos=True, reverse=False, enable_sampling=False"
encoder(
    "encode Encode tokenize Tokenize",
    *("pieces, sentence, out_type=str", "pieces, [sentence], return_type=int", _ENDS),
)
encoder("encode_as_ids EncodeAsIds encode_as_pieces EncodeAsPieces", "pieces, sentence", _ENDS)
method("decode Decode decode_ids DecodeIds id_to_piece IdToPiece", "pieces, numbers")
method("decode_pieces DecodePieces piece_to_id PieceToId __getitem__", "pieces, list('ac')")
method("bos_id eos_id pad_id unk_id __len__", "pieces")
method("vocab_size piece_size get_piece_size GetPieceSize", "pieces")
