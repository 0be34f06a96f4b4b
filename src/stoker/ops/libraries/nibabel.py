"""nibabel's NIfTI images. An image reads its voxels only when asked, and then keeps them."""

from functools import partial
from typing import Any

from stoker.adapters.nibabel import set_voxels, voxels_test
from stoker.ops import op
from stoker.ops.libraries.conditions import all_of, argument_is, has_suffix
from stoker.ops.objects import objects
from stoker.ops.op import Decoding, Effect

function = partial(op.function, "nibabel", traced=False)


def _is_one_file(path: Any = None, /, **_: object) -> bool:
    """The other formats keep their header in a second file."""
    return has_suffix(path, ".nii .nii.gz .nii.bz2")


# These have no state, as what an image has kept may have been written to.
IMAGE, HEADER = objects("nibabel.Nifti1Image"), objects("nibabel.Nifti1Header")
PROXY = objects("nibabel.arrayproxy.ArrayProxy")

function(
    "load",
    *("nifti.get_filename()", "saved(nifti.to_filename, '.nii'), mmap=False"),
    effect=Effect.READ,
    decoding=Decoding.RAW,
    when=all_of(_is_one_file, argument_is(None, "mmap", False)),
)
function("as_closest_canonical", "nifti, False", "nifti, enforce_diag=False", aliases=True)
function("aff2axcodes io_orientation", "nifti.affine")

get_fdata = partial(op.method, IMAGE, "get_fdata", aliases=True)
get_fdata(
    *("nifti, 'fill', 'f8'", "nifti, caching='fill', dtype=numpy.float32"),
    when=argument_is(1, "caching", "fill"),
    unless=lambda: voxels_test.failure,
    attach=set_voxels,
)
get_fdata(
    *("nifti, 'unchanged', 'f8'", "nifti, caching='unchanged', dtype=numpy.float32"),
    when=lambda _, caching=None, *__, **___: type(caching) is str and caching == "unchanged",
)
op.method(IMAGE, "get_data_dtype", "nifti")
op.attribute(IMAGE, "affine shape ndim header dataobj", "nifti")

op.method(
    HEADER,
    "get_zooms get_data_shape get_data_dtype get_xyzt_units get_slope_inter get_best_affine "
    "get_qform get_sform",
    "nifti.header",
)
op.method(HEADER, "__getitem__", "nifti.header, 'pixdim'", aliases=True)
op.method(PROXY, "__getitem__", "nifti.dataobj, (..., 1)", "nifti.dataobj, slice(None)")
op.method(PROXY, "get_unscaled", "nifti.dataobj")
op.attribute(PROXY, "shape ndim dtype slope inter", "nifti.dataobj")
