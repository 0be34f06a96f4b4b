"""Datasets that read videos, DICOM studies and shards straight from their files."""

from stoker.sources.dicom.dataset import DicomVolumes
from stoker.sources.shards.dataset import Shards
from stoker.sources.video.dataset import VideoFrames

__all__ = ["DicomVolumes", "Shards", "VideoFrames"]
