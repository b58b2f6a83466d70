"""Private. The nouns that every other room shares."""
