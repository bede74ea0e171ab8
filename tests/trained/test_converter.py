"""Strata's conversion of SmolLM3 against that of llama.cpp's own converter."""

import subprocess

import numpy as np
from huggingface_hub import snapshot_download
from llama_cpp import Llama

from strata.llama import load_vocabulary
from tests.clients.install import from_conda_forge
from tests.support.assets import CACHE, SMOLLM3, llama_cpp_source, once
from tests.trained.smollm3 import smollm3

TEXT = (
    "<|im_start|>user\nIt's 12:45, and I'VE counted 1234567 naïve llamas 🦙 in Zürich.\r\n\r\n"
    "我想在apple工作, нещо на Български<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n"
    '<tool_call>\n{"name": "write", "arguments": {"path": "a.py"}}\n</tool_call>\n'
    "def fibonacci(n):\n\tif n < 2:  # the base case\n        return  n\n"
    "The capital of France is Paris, and the capital of Italy is"
)


def convert_with_llama_cpp(target):
    python = from_conda_forge("pytorch-cpu", "transformers", "sentencepiece") / "python"
    folder = snapshot_download(SMOLLM3, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    script = llama_cpp_source() / "convert_hf_to_gguf.py"
    command = [python, script, folder, "--outtype", "f16", "--outfile", target]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def logits_of(path, ids):
    llama = Llama(str(path), logits_all=True, verbose=False)
    llama.eval(ids)
    logits = llama.scores[: len(ids)].copy()
    llama.close()
    return logits


def test_ids_and_predictions_are_those_of_llama_cpps_gguf():
    paths = smollm3("F16"), once(CACHE / "reference" / "SmolLM3-F16.gguf", convert_with_llama_cpp)
    ours, theirs = map(load_vocabulary, paths)
    ids = ours.tokenize(TEXT).tolist()
    assert ids == theirs.tokenize(TEXT).tolist()
    assert (ours.leading_token, ours.end_tokens) == (theirs.leading_token, theirs.end_tokens)

    our_logits, their_logits = (logits_of(path, ids) for path in paths)
    our_best, their_best = (np.argsort(-logits)[:, :5] for logits in (our_logits, their_logits))
    assert our_best.tolist() == their_best.tolist()
    assert np.abs(our_logits - their_logits).max() < 0.01
    assert ours.piece(int(our_best[-1, 0])) == b" Rome"


def test_a_word_that_no_merge_reaches_is_one_token_as_in_the_models_own_tokenizer():
    """llama.cpp's converter loses the tokenizer's `ignore_merges`, and makes three of this one."""
    assert load_vocabulary(smollm3()).tokenize(" in Việt Nam").tolist() == [304, 101798, 31074]
