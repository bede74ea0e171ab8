"""Converts Llama, SmolLM3 and BERT safetensors to GGUF. Other architectures are llama.cpp's job.

Thread: the main one.
May import: llama, to quantise.
"""
