"""torchvision's transforms, and the kernel programs that they become."""
