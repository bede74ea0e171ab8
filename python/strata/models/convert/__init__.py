"""Converts Llama and SmolLM3 safetensors to GGUF. Other architectures are llama.cpp's job.

Thread: the main one.
May import: llama, to quantise.
"""
