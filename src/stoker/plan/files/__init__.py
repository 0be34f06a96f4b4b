"""What is kept of files, and how a change to one is noticed."""
