"""`VideoFrames`, on PyAV."""
