from strata.llama.model import Model
from strata.llama.sampler import Sampler
from strata.llama.tokenizer import load_vocabulary

__all__ = ["Model", "Sampler", "load_vocabulary"]
