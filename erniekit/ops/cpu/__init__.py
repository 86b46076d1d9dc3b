"""Operations tuned for the CPU."""
