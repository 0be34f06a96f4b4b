"""`executor="ray"`. Nothing here imports Ray until a loader asks for it."""
