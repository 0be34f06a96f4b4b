"""A batch's way to the device, and data that is kept there."""
