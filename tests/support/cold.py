"""The reference for cached state: llama.cpp reading the same ids from zero, without Strata."""

import llama_cpp
import numpy as np

from tests.support.replies import every_logprob

TOLERANCE = 0.02


class ColdModel:
    def __init__(self, path, max_tokens=4096):
        self._model = llama_cpp.llama_model_load_from_file(
            str(path).encode(), llama_cpp.llama_model_default_params()
        )
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = max_tokens
        params.n_threads = params.n_threads_batch = 1
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = llama_cpp.llama_init_from_model(self._model, params)
        self._batch = llama_cpp.llama_batch_ext_init(self._context)
        self._size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def logprobs(self, prompt_ids, reply_ids):
        """Of each reply token, given everything before it."""
        return self._at([*prompt_ids, *reply_ids], len(prompt_ids) + np.arange(len(reply_ids)))

    def error(self, *completions):
        """The largest difference in chat replies `WITH_IDS`, each going on from the last."""
        ids, positions, served = [], [], []
        for completion in completions:
            choice, prompt = completion["choices"][0], completion["prompt_token_ids"]
            assert prompt[: len(ids)] == ids
            ids = prompt + choice["token_ids"]
            positions += range(len(prompt), len(ids))
            served += [entry["logprob"] for entry in every_logprob(choice)]
        return float(np.abs(self._at(ids, positions) - served).max())

    def _at(self, ids, positions):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        batch, wanted = self._batch, set(positions)
        llama_cpp.llama_batch_ext_clear(batch)
        for position, token in enumerate(ids[:-1]):
            assert llama_cpp.llama_batch_ext_add_token(batch, 0, token) == position
            llama_cpp.llama_batch_ext_set_pos(batch, position, llama_cpp.llama_pos(position))
            llama_cpp.llama_batch_ext_set_output_logits(batch, position, position + 1 in wanted)
        kind = llama_cpp.LLAMA_PROCESS_TYPE_DECODE
        assert llama_cpp.llama_process(self._context, kind, batch) == 0
        return np.array([self._logprob(int(at) - 1, ids[at]) for at in positions])

    def _logprob(self, index, token):
        pointer = llama_cpp.llama_get_logits_ith(self._context, index)
        row = np.ctypeslib.as_array(pointer, (self._size,))
        return row[token] - row.max() - np.log(np.exp(row - row.max()).sum())

    def close(self):
        llama_cpp.llama_batch_ext_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)


WITH_IDS = {"logprobs": True, "return_token_ids": True}
