"""The sequences that are live in llama.cpp, and moving their state to and from the store."""
