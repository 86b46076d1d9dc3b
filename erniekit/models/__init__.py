"""One decoder for the Llama, Qwen and ERNIE 4.5 families, and its weights in and out."""
