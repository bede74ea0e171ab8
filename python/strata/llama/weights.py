"""A model's weights, on the devices that the settings name."""

import ctypes
import os
from pathlib import Path
from typing import Any

import llama_cpp

from strata.errors import StartupError
from strata.llama import ggml
from strata.llama.amx import avoid_faulty_amx
from strata.llama.binding import freer, load_model, metadata_overrides
from strata.llama.devices import HOST, Gpu, all_gpus, chosen_gpus, named
from strata.llama.files import read_header
from strata.llama.log import Transcript
from strata.settings import Settings

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_MROPE_TYPES = (llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE)
_SPLIT_MODES = {"none": 0, "layer": 1, "row": 2, "tensor": 3}
_LOAD_MODES = {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4}


def tensor_rules(settings: Settings) -> list[tuple[str, Gpu | None]]:
    """`--override-tensor`: each pattern with its GPU, or None for the host. The first one wins."""
    gpus = all_gpus(settings.rpc) if settings.override_tensor else []
    return [
        (pattern, None if name.upper() == HOST else named(name, gpus, "--override-tensor"))
        for pattern, name in settings.override_tensor
    ]


class Weights:
    """Close its contexts first. A dry run reads no weights, and its contexts allocate nothing."""

    def __init__(self, settings: Settings, *, dry_run: bool = False) -> None:
        self.is_dry_run, self.gpus = dry_run, chosen_gpus(settings)
        if settings.repack:
            avoid_faulty_amx()
        params = self._params(settings)
        model, self.log_lines = load_model(settings.model, params, quiet=dry_run)
        self.handle = model
        self.close = freer(self, llama_cpp.llama_model_free, model)
        self.architecture = self.metadata("general.architecture") or ""
        self.trained_tokens = llama_cpp.llama_model_n_ctx_train(model)
        self.window_tokens = llama_cpp.llama_model_n_swa(model)
        self.is_recurrent: bool = llama_cpp.llama_model_is_recurrent(model)
        self.is_hybrid: bool = llama_cpp.llama_model_is_hybrid(model)
        self.is_causal = not (
            llama_cpp.llama_model_has_encoder(model) or llama_cpp.llama_model_is_diffusion(model)
        )
        vocab: Any = llama_cpp.llama_model_get_vocab(model)
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(vocab)
        self.hidden_width = llama_cpp.llama_model_n_embd_out(model)
        self.has_mrope = llama_cpp.llama_model_rope_type(model) in _MROPE_TYPES
        blocks = llama_cpp.llama_model_n_layer(model)
        # As `--n-gpu-layers` counts them: also a draft head's, and the output.
        self.layers = blocks + llama_cpp.llama_model_n_layer_nextn(model) + 1
        self.loaded_blocks = self.layers - 1 if params.load_mtp else blocks
        wanted = self.layers if params.n_gpu_layers < 0 else min(params.n_gpu_layers, self.layers)
        self.gpu_layers = wanted if self.gpus else 0
        self.is_all_on_gpu = self.gpu_layers == self.layers and not self._host_rules
        self.has_experts = self.metadata(f"{self.architecture}.expert_count") not in (None, "0")
        self.can_cache_experts = bool(self.has_experts and self.gpu_layers and self._host_rules)
        self.adapters = [] if dry_run else [(self._adapter(p), s) for p, s in settings.lora]

    def metadata(self, key: str) -> str | None:
        read = llama_cpp.llama_model_meta_val_str
        length = read(self.handle, key.encode(), b"", 0)
        if length < 0:
            return None
        buffer = ctypes.create_string_buffer(length + 1)
        read(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def _params(self, settings: Settings) -> Any:
        """llama.cpp keeps its pointers, so their arrays live as long as this object."""
        params: Any = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = -1 if settings.n_gpu_layers is None else settings.n_gpu_layers
        params.split_mode = _SPLIT_MODES[settings.split_mode if self.gpus else "layer"]
        params.main_gpu = 0 if settings.split_mode == "none" else settings.main_gpu
        params.load_mode = _LOAD_MODES["none" if self.is_dry_run else settings.load_mode]
        params.load_mtp = settings.spec_draft_model == settings.model
        # The experts' cache cannot read repacked weights. Beside a GPU that uploads, none are.
        hides_experts = settings.moe_cache_mib and not all(gpu.uploads for gpu in self.gpus)
        params.use_extra_bufts = settings.repack and not hides_experts
        # Each list ends with an empty entry.
        self._devices = (ctypes.c_void_p * (len(self.gpus) + 1))(*(g.handle for g in self.gpus))
        params.devices = ctypes.addressof(self._devices)
        most = llama_cpp.llama_max_devices()
        self._split = params.tensor_split = (ctypes.c_float * most)(*settings.tensor_split[:most])
        self._override_tensors(params, settings)
        if self.is_dry_run:
            header = read_header(settings.model)
            # Building the tokenizer would take most of the time.
            size_key = f"{header.architecture}.vocab_size"
            values = {"tokenizer.ggml.model": "none", size_key: header.vocabulary_size}
            self._metadata = params.kv_overrides = metadata_overrides(values)
            params.no_alloc = True
        return params

    def _override_tensors(self, params: Any, settings: Settings) -> None:
        rules = tensor_rules(settings)
        if settings.n_cpu_moe and self.gpus:
            # More than any model has stands for all of them.
            blocks = (
                "|".join(map(str, range(settings.n_cpu_moe)))
                if settings.n_cpu_moe < 512
                else r"\d+"
            )
            rules.append((rf"blk\.({blocks}){EXPERTS}", None))
        self._host_rules = any(gpu is None for _, gpu in rules)
        self._overrides = (ggml.TensorOverride * (len(rules) + 1))()
        for index, (pattern, gpu) in enumerate(rules):
            target = ggml.device_buffer_type(gpu.handle) if gpu else ggml.host_buffer_type()
            self._overrides[index] = ggml.TensorOverride(pattern.encode(), target)
        if rules:
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)

    def _adapter(self, path: Path) -> Any:
        """It is freed with the model."""
        with Transcript() as said:
            adapter = llama_cpp.llama_adapter_lora_init(self.handle, os.fsencode(path))
        if not adapter:
            raise StartupError(f"cannot load the adapter {path}: {said.reason}")
        self.log_lines += said.lines
        return adapter
