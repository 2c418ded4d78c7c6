"""What a replacement holds, and in what order. No I/O."""
