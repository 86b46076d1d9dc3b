"""Operations tuned for float32 on the CPU."""
