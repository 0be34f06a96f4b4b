"""The runtime for samples that draw. It puts calls off, behind handles."""
