"""Samples in tar and zip files, local or remote."""
