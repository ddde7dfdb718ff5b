"""What the stream does not carry, and a cutover brings over."""
