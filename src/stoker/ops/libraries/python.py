"""Python's operators, built-in functions and standard library."""

from functools import partial

from stoker.ops.objects import objects
from stoker.ops.op import Access, BatchRule, attribute, function, method
from stoker.ops.values import Family, family_of


def _has_tensor(*operands: object) -> bool:
    return Family.TENSOR in map(family_of, operands)


_OPERANDS = ("floats, 2", "tensor, 0.5", "ints, row", "count, 3")
for _name, _rule in {
    "add": BatchRule.ADD,
    "sub": BatchRule.SUBTRACT,
    "mul": BatchRule.MULTIPLY,
    "truediv": BatchRule.DIVIDE,
}.items():
    function("operator", _name, *_OPERANDS, batch=_rule)
    function("operator", f"i{_name}", *_OPERANDS[:2], batch=_rule, writes=True, aliases=True)
function("operator", "eq ne lt le gt ge", *_OPERANDS, batch=BatchRule.ELEMENTWISE)
function("operator", "neg", "floats", "tensor", "count", batch=BatchRule.ELEMENTWISE)
function("operator", "floordiv mod", *_OPERANDS, keeps_form=True)
function("operator", "pow", "tensor, 1.5", when=_has_tensor, threaded=True)
function("operator", "pow", "floats, 2", "count, 3")
function("operator", "and_ or_ xor lshift rshift", "ints, 3", "count, 3")
function("operator", "inv", "mask", "count")
function(
    "operator", "ifloordiv imod iand ior ixor ilshift irshift", "ints, 3", writes=True, aliases=True
)
function(
    "operator", "ipow", "tensor, 2", when=_has_tensor, writes=True, aliases=True, threaded=True
)
function("operator", "ipow", "floats, 2", writes=True, aliases=True)
function("operator", "not_", "count")
function("operator", "is_ is_not", "count, None", access=Access.TYPE)
[CONTAINS] = function("operator", "contains", "numbers, 3", "mapping, 'a'", access=Access.ENTRY)
[GETITEM] = function(
    "operator",
    "getitem",
    *("floats, 1", "tensor, (..., slice(2))", "numbers, 0", "mapping, 'a'"),
    aliases=True,
    access=Access.ENTRY,
    batch=BatchRule.INDEX,
)
[SETITEM] = function("operator", "setitem", "floats, 0, 1", "tensor, 1, 0", writes=True)

[BOOL] = function("builtins", "bool", "count")
[SLICE] = function("builtins", "slice", "count, 20, 2")
[FORMAT] = function("builtins", "format", "number, '.2f'")
function("builtins", "len", "floats", "numbers", access=Access.SHAPE)
function("builtins", "isinstance", "number, float", access=Access.TYPE)
function("builtins", "int float", "number", "floats[0, 0]", batch=BatchRule.CONVERT)
function("builtins", "int", "str(count), 16", "str(count), base=16")
function("builtins", "str", "number", "b'a', 'ascii', 'strict'", "b'a', encoding='ascii'")
function("builtins", "repr ascii chr", "count")
function("builtins", "ord", "text[-1]")
function("builtins", "abs", "number", "floats")
function("builtins", "round", "number, 1", "number, ndigits=2")
function("builtins", "divmod", "count, 3")
function("builtins", "range", "count, 20, 2")
function("builtins", "min max", "numbers, default=0", "count, *numbers", aliases=True)

function("math", "floor ceil trunc sqrt exp log2 log10 log1p sin cos tan tanh", "number")
function("math", "radians degrees fabs isnan isinf isfinite", "number")
function("math", "log pow atan2 hypot", "number, 2")

function("os", "fspath", "path")
function("os.path", "join", "text, *'ab'")
function("os.path", "basename dirname splitext split normpath", "text", "path")
function("pathlib", "Path", "text, *'ab'")
method(Family.PATH, "joinpath", "path, *'ab'")
method(Family.PATH, "with_suffix", "path, '.png'", "path, suffix='.png'")
method(Family.PATH, "with_name", "path, 'b'", "path, name='b'")
method(Family.PATH, "as_posix", "path")
attribute(Family.PATH, "name stem suffix parent parts", "path")

method(Family.STR, "lower upper title capitalize casefold swapcase", "text")
method(Family.STR, "isalnum isalpha isascii isdecimal isdigit isidentifier islower", "text")
method(Family.STR, "isnumeric isprintable isspace istitle isupper", "text")
method(
    Family.STR, "strip lstrip rstrip removeprefix removesuffix partition rpartition", "text, 'a'"
)
method(Family.STR, "count find rfind index rindex startswith endswith", "text, 'a', 0, 9")
method(Family.STR, "split rsplit", "text, '_', 1", "text, sep='_', maxsplit=1")
method(Family.STR, "splitlines", "text, True", "text, keepends=True")
method(Family.STR, "center ljust rjust", "text, 20, '-'")
method(Family.STR, "zfill expandtabs", "text, 20")
method(Family.STR, "replace", "text, 'a', 'b', 1")
method(Family.STR, "encode", "text, 'utf-8', 'strict'")
method(Family.STR, "join", "text, 'ab'")
method(Family.STR, "translate format_map", "text, {97: 98}")
method(Family.STR, "format", "text + '{}{a}', *numbers, **mapping")
method(Family.DICT, "get", "mapping, 'a', 0", aliases=True, access=Access.ENTRY)
method(Family.SEQUENCE, "index", "[*numbers, 3], 3, 0, 9", access=Access.ENTRY)
method(Family.SEQUENCE, "count", "numbers, 3", access=Access.ENTRY)

# For recorded runs alone. Their runtime follows `len`, `getattr`, `isinstance` and the like itself.
recorded = partial(function, traced=False)

recorded("builtins", "sum", "numbers, 0", "[numbers], start=[]", aliases=True)
recorded("builtins", "any all", "numbers")
recorded("builtins", "pow", "count, 2, 5")
recorded("builtins", "hex bin oct", "count")
recorded("builtins", "complex", "number, 2")
recorded("builtins", "bytes", "numbers", "text, 'ascii', 'strict'", "text, encoding='ascii'")
recorded("builtins", "bytearray", "numbers")
recorded("builtins", "issubclass", "int, int", access=Access.TYPE)
recorded("builtins", "super", "bool, True", access=Access.TYPE, aliases=True)
recorded("operator", "index", "count")
recorded("typing", "cast", "int, count", access=Access.TYPE, aliases=True)
recorded("math", "asin acos atan sinh cosh expm1 erf", "number - 1")
recorded("math", "copysign fmod gcd lcm comb", "count, 3")
recorded("math", "isqrt factorial", "count")
recorded("math", "prod fsum", "numbers")
recorded("math", "isclose", "number, 1, rel_tol=0.1, abs_tol=0.1")

method(Family.STR, "encode", "text, encoding='utf-8', errors='strict'", traced=False)
BYTES, INT, FLOAT = (objects(f"builtins.{name}") for name in ("bytes", "int", "float"))
[DECODE] = method(
    BYTES, "decode", "b'a', 'ascii', 'strict'", "b'a', encoding='ascii', errors='strict'"
)
method(BYTES, "strip lstrip rstrip startswith endswith find count", "b'ab', b'a'")
method(BYTES, "split rsplit", "b'a b', b' ', 1")
method(BYTES, "replace", "b'a', b'a', b'b'")
method(BYTES, "join", "b'a', [b'a', b'b']")
method(BYTES, "splitlines hex lower upper", "b'a'")
method(INT, "bit_length", "count")
method(INT, "to_bytes", "count, 2, 'big', signed=True", "count, length=2, byteorder='big'")
method(FLOAT, "is_integer", "number")
