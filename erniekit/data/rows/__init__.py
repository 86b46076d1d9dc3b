"""What a record means: row formats, and the conversations that they make."""
