"""ElementTree. Its parser loads no external entity, so a document depends on one file."""

from functools import partial

from stoker.ops import op
from stoker.ops.objects import objects
from stoker.ops.op import Effect

_MODULE = "xml.etree.ElementTree"
function = partial(op.function, _MODULE, traced=False)
method = partial(op.method, aliases=True)

function(
    "parse",
    "saved(Path.write_text, '.xml', document)",
    "io.StringIO(document)",
    effect=Effect.READ,
)
function("XML", "document", "text=document.encode()", decodes=True)  # also named `fromstring`

TREE, ELEMENT = objects(f"{_MODULE}.ElementTree"), objects(f"{_MODULE}.Element")
method(TREE, "getroot", "ET.ElementTree(element)")
for _type, _example in ((TREE, "ET.ElementTree(element)"), (ELEMENT, "element")):
    method(
        _type,
        "find findall iterfind",
        f"{_example}, 'a', None",
        f"{_example}, '*/b', namespaces={{}}",
    )
    method(
        _type, "findtext", f"{_example}, 'a/b', ''", f"{_example}, 'c', default=0, namespaces={{}}"
    )
    method(_type, "iter", f"{_example}, 'a'", f"{_example}, tag='b'")
method(ELEMENT, "get", "element, 'id', 0", "element, 'x', default=0")
method(ELEMENT, "keys items itertext __len__", "element")
# It has no `__iter__`: a loop over it goes through this.
method(ELEMENT, "__getitem__", "element, 0", "element, slice(1)")
op.attribute(ELEMENT, "tag text tail attrib", "element")
