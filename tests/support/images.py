"""Images for requests, models that see them, and a cold read through mtmd's own helper."""

import ctypes
from base64 import b64encode
from hashlib import sha256
from io import BytesIO
from itertools import groupby
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

from tests.support import scripted_projector
from tests.support.assets import CACHE, once, scripted
from tests.support.cold import ColdModel
from tests.support.replies import every_logprob
from tests.support.scripted_projector import KINDS, MARKERS, write_projector


def seeing(memory, width=256, **options):
    """A scripted model, and the settings that give it a projector."""
    recipe = sha256(Path(scripted_projector.__file__).read_bytes()).hexdigest()[:16]
    path = CACHE / "scripted" / recipe / f"mmproj-{KINDS[memory]}-{width}.gguf"
    once(path, lambda to: write_projector(to, KINDS[memory], width))
    model = scripted(memory, markers=MARKERS, width=width, **options)
    return model, {"mmproj": path, "mmproj_auto": False}


def noise(seed, width=96, height=64):
    cells = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def part(image, protocol="chat"):
    """A block of content, from a picture or a file's bytes."""
    data = b64encode(image if isinstance(image, bytes) else saved(image)).decode()
    url = f"data:image/png;base64,{data}"
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "messages": {"type": "image", "source": {"type": "base64", "data": data}},
    }[protocol]


def counted(monkeypatch, owner, name):
    """A list that grows with each call."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or real(*given))
    return calls


class ColdVisionModel(ColdModel):
    def __init__(self, path, projector):
        super().__init__(path)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.print_timings = 1, False
        self._mtmd = mtmd.mtmd_init_from_file(bytes(projector), self._model, params)

    def error_with(self, completion, pictures):
        """Of a chat reply `WITH_IDS`, whose prompt has these pictures, of one slice each."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        position, pictures, choice = 0, list(pictures), completion["choices"][0]
        *prompt, last = completion["prompt_token_ids"]
        for is_image, ids in groupby(prompt, lambda token: token < 0):
            if is_image:
                position = self._read_image(pictures.pop(0), position, len(list(ids)))
            else:
                position = self._read_text(list(ids), position, wants_logits=False)
        assert not pictures
        ids = choice["token_ids"]
        self._read_text([last, *ids[:-1]], position, wants_logits=True)
        served = [entry["logprob"] for entry in every_logprob(choice)]
        return np.abs(
            [self._logprob(row, id) for row, id in enumerate(ids)] - np.array(served)
        ).max()

    def _read_text(self, ids, start, *, wants_logits):
        llama_cpp.llama_batch_ext_clear(self._batch)
        for index, token in enumerate(ids):
            llama_cpp.llama_batch_ext_add_token(self._batch, 0, token)
            llama_cpp.llama_batch_ext_set_pos(
                self._batch, index, llama_cpp.llama_pos(start + index)
            )
            llama_cpp.llama_batch_ext_set_output_logits(self._batch, index, wants_logits)
        kind = llama_cpp.LLAMA_PROCESS_TYPE_DECODE
        assert llama_cpp.llama_process(self._context, kind, self._batch) == 0
        return start + len(ids)

    def _read_image(self, picture, start, cells):
        data = (ctypes.c_uint8 * (3 * picture.width * picture.height))(*picture.tobytes())
        bitmap, chunks = mtmd.mtmd_bitmap_init(*picture.size, data), mtmd.mtmd_input_chunks_init()
        parts = ctypes.pointer(ctypes.pointer(mtmd.mtmd_input_part(bitmap=bitmap)))
        assert mtmd.mtmd_tokenize_from_parts(self._mtmd, chunks, parts, 1, False) == 0
        chunk, end = mtmd.mtmd_input_chunks_get(chunks, 1), llama_cpp.llama_pos()
        assert mtmd.mtmd_input_chunk_get_n_tokens(chunk) == cells
        where = self._mtmd, self._context, chunk, start, 0, 512, False, ctypes.pointer(end)
        assert mtmd.mtmd_helper_eval_chunk_single(*where) == 0
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return end.value

    def close(self):
        mtmd.mtmd_free(self._mtmd)
        super().close()
