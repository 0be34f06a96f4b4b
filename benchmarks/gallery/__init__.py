"""Datasets written in the styles of tutorials and competition notebooks.

The tests compare each with the plain path, and the `gallery` benchmark times each.
"""

from benchmarks.gallery import arrays, images, irregular  # noqa: F401
from benchmarks.gallery.materials import GALLERY, Materials

__all__ = ["GALLERY", "Materials"]
