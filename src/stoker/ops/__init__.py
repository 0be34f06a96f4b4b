"""All that Stoker knows of each library operation."""
