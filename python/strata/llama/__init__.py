"""llama.cpp: its binding, model, tokenizer, sampler and devices. It holds no policy.

Thread: a context belongs to one at a time; the tokenizer is safe on any.
May import: only the shared types, and it alone imports `llama_cpp`.
"""

from strata.llama.libraries import CPU_VARIANT, gpu_backends
from strata.llama.model import Model
from strata.llama.sampler import Sampler
from strata.llama.tokenizer import load_vocabulary

__all__ = ["CPU_VARIANT", "Model", "Sampler", "gpu_backends", "load_vocabulary"]
