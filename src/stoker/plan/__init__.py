"""The plain path, and the choice between it and the compiler's plan for each batch."""
