"""Pictures: finding and checking them, their tokens, and their pixels."""
