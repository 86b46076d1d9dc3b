"""The readers. They import Paddle only when one is constructed."""
