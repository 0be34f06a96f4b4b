"""`DicomVolumes`, on pydicom."""
