"""Which FFmpeg torchcodec has loaded."""

from stoker.adapters.selftest import Private

ffmpeg_versions = Private("torchcodec", "torchcodec._core:get_ffmpeg_library_versions")
