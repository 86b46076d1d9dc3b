"""Parse records of any known row format into conversations."""
