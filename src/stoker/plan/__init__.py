"""What a Dataset does, as steps: recognise, fuse, guard, explain."""
