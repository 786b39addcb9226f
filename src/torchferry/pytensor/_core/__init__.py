"""What all parts of the linker share."""
