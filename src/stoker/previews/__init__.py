"""`stoker.preview`. The folder has another name, as importing it would hide the function."""
