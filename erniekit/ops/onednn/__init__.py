"""Operations on the CPU through oneDNN, with products in float32 or bfloat16."""
