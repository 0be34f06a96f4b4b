"""Datasets that read videos and DICOM studies straight from their files."""

from stoker.sources.dicom.dataset import DicomVolumes
from stoker.sources.video.dataset import VideoFrames

__all__ = ["DicomVolumes", "VideoFrames"]
