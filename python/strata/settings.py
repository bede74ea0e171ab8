"""Everything that the operator decides. The command line fills it in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from platformdirs import user_cache_path

from strata.request import Sampling

MIB = 1024 * 1024
# The most that a draft head is asked for, unless the user fixes it. Each costs a hybrid memory.
HEAD_TOKENS = 3
# Where converted models go, within the cache folder.
MODELS_FOLDER = "models"
# In the order of llama.cpp's numbers.
POOLINGS = ("none", "mean", "cls", "last", "rank")
# A chat model is any that writes text, also one with no chat template.
Kind = Literal["chat", "embedding", "reranking"]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Under llama.cpp's names. None leaves a value to the model."""

    rope_scaling: str | None = None
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    yarn_orig_ctx: int | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_slow: float | None = None
    yarn_beta_fast: float | None = None


@dataclass(frozen=True, kw_only=True)
class Routing:
    """For several models, or one that sleeps."""

    # Those after the first on the command line.
    more_models: tuple[str, ...] = ()
    models_dir: Path | None = None
    models_preset: Path | None = None
    # 0 for any number.
    models_max: int = 4
    models_memory_margin: int = 0
    models_autoload: bool = True
    models_default: str | None = None
    sleep_idle_seconds: float | None = None

    @property
    def has_several(self) -> bool:
        return bool(self.more_models or self.models_dir or self.models_preset)

    @property
    def needs_router(self) -> bool:
        return self.has_several or self.sleep_idle_seconds is not None


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Path
    # What `/v1/models` calls the model; the file's name if empty.
    alias: str = ""
    offline: bool = False
    # The model's header decides what it serves, unless these two say otherwise.
    embeddings: bool = False
    pooling: str | None = None
    # As llama-server numbers them: none, to int16's range, or else the p of a p-norm.
    embd_normalize: int = 2

    host: str = "127.0.0.1"
    port: int = 8080
    api_keys: tuple[str, ...] = ()
    allow_no_key: bool = False
    cors: tuple[str, ...] = ()
    explain_text: bool = False
    heartbeat_seconds: float = 10.0
    verbose: bool = False

    routing: Routing = Routing()
    # The router sets these for a worker.
    is_routed: bool = False
    # It gives the second model on one file a folder of state of its own.
    twin_name: str = ""
    # A bound on what fitting chooses.
    most_context_tokens: int | None = None
    # By device: what other models use, though the system calls it free.
    unseen_bytes: dict[str, int] = field(default_factory=dict)

    # None for as much of the model's own as fits.
    ctx_size: int | None = None
    threads: int | None = None
    threads_batch: int | None = None
    load_mode: str = "auto"
    repack: bool = True
    # Each adapter with its scale.
    lora: tuple[tuple[Path, float], ...] = ()
    rope: Rope = Rope()
    mmproj: Path | None = None
    # False if the user named it, or wants none. True looks on the hub even for a cached model.
    mmproj_auto: bool | None = None
    mmproj_offload: bool = True
    image_min_tokens: int | None = None
    image_max_tokens: int | None = None
    flash_attn: Literal["on", "off", "auto"] = "auto"
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    # None leaves these two to the engine, which chooses by the device.
    batch_size: int | None = None
    ubatch_size: int | None = None
    parallel: int = 4
    # Otherwise fitting may lower it.
    is_parallel_given: bool = False
    max_queue: int = 256
    spec_type: Literal["auto", "none", "draft-mtp"] = "auto"
    spec_draft_n_max: int = 63
    # The file with the draft head. Fitting sets it, to the model's own or to None.
    spec_draft_model: Path | None = None

    fit: bool = True
    # The context that fitting keeps before it moves weights to RAM; None for its own choice.
    fit_ctx: int | None = None
    # What it leaves free on each GPU. The last counts for the rest.
    fit_target_mib: tuple[int, ...] = (1024,)
    # None leaves these three to fitting. Negative layers are all of them.
    n_gpu_layers: int | None = None
    n_cpu_moe: int | None = None
    moe_cache_mib: int | None = None
    moe_cache_cpu_share: float = 0.0
    # Each pattern of tensors' names with a device.
    override_tensor: tuple[tuple[str, str], ...] = ()
    device: tuple[str, ...] = ()
    rpc: tuple[str, ...] = ()
    split_mode: str = "layer"
    tensor_split: tuple[float, ...] = ()
    main_gpu: int = 0
    kv_offload: bool = True

    # For what a request leaves open.
    sampling: Sampling = field(default_factory=Sampling)
    n_predict: int | None = None
    reasoning: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    chat_template: str | None = None
    chat_template_file: Path | None = None
    spm_infill: bool = False
    dialect: str | None = None
    old_reasoning: Literal["template", "keep"] = "template"
    # Negative for no budget.
    reasoning_budget: int = -1
    # What ends the thinking when its budget is spent; None for Strata's own words.
    reasoning_budget_message: str | None = None
    read_ahead: bool = True

    snapshots: Literal["auto", "layers", "whole"] = "auto"
    # None leaves this and `checkpoint_every` to the engine.
    cache_ram_mib: int | None = None
    cache_disk_mib: int = 16384
    cache_dir: Path = field(default_factory=lambda: user_cache_path("strata"))
    # The most checkpoints kept, None for any number; 0 turns reuse of state off.
    prompt_cache: int | None = None
    checkpoint_every: int | None = None
    live_ckpt_min: int = 1024
    # A check mode that prefills every prompt from zero.
    ckpt_reread: bool = False
    # Off only to measure what frontiers give: turns are then rendered from the client's copy.
    frontiers: bool = True
