"""Everything that the operator decides. The command line fills it in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path

MIB = 1024 * 1024
# Where converted models go, within the cache folder.
MODELS_FOLDER = "models"


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Path
    # What `/v1/models` calls the model; the file's name if empty.
    alias: str = ""

    host: str = "127.0.0.1"
    port: int = 8080
    api_keys: tuple[str, ...] = ()
    allow_no_key: bool = False
    cors: tuple[str, ...] = ()
    explain_text: bool = False
    heartbeat_seconds: float = 10.0

    # None for the model's own, at most 65536.
    ctx_size: int | None = None
    threads: int | None = None
    # Negative for all of them.
    n_gpu_layers: int = -1
    flash_attn: Literal["on", "off", "auto"] = "auto"
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    batch_size: int = 512
    # None for the engine's choice.
    ubatch_size: int | None = None
    parallel: int = 4
    max_queue: int = 256
    spec_type: Literal["auto", "none"] = "auto"
    spec_draft_n_max: int = 63

    chat_template_file: Path | None = None
    dialect: str | None = None
    old_reasoning: Literal["template", "keep"] = "template"
    # Negative for no budget.
    reasoning_budget: int = -1
    read_ahead: bool = True

    snapshots: Literal["auto", "layers", "whole"] = "auto"
    cache_ram_mib: int = 8192
    cache_disk_mib: int = 16384
    cache_dir: Path = field(default_factory=lambda: user_cache_path("strata"))
    # The most checkpoints kept, None for any number; 0 turns reuse of state off.
    prompt_cache: int | None = None
    checkpoint_every: int = 2048
    live_ckpt_min: int = 1024
    # A check mode that reads every prompt from zero.
    ckpt_reread: bool = False
    # Off only to measure what frontiers give: turns are then rendered from the client's copy.
    frontiers: bool = True
