"""Finding a draft head that Strata can drive, and opening it."""

from dataclasses import replace
from pathlib import Path

from strata.engine.drafts.head import Head
from strata.errors import StartupError
from strata.llama.context import Context, ContextOptions
from strata.llama.files import files_of, fingerprint, read_header, tensor_sizes
from strata.llama.weights import Weights
from strata.settings import Settings

# Those whose head is one attention block with a plain KV cache of its own.
_DRIVEN = frozenset(
    {"qwen35", "qwen35moe", "qwen3next", "glm4moe", "glm-dsa", "deepseek2", "deepseek32"}
)


def find_head(settings: Settings) -> Path | None:
    """The file that has it. Raises if there is one that cannot be used."""
    path = settings.spec_draft_model or settings.model
    blocks = sum(name.endswith(".nextn.eh_proj.weight") for name in tensor_sizes(path))
    if not blocks and settings.spec_draft_model is None:
        if settings.spec_type == "draft-mtp":
            raise StartupError(f"{path.name} has no MTP head; -md names one in a file of its own")
        return None
    own, model = read_header(path), read_header(settings.model)
    if own.architecture not in _DRIVEN or blocks != 1:
        raise StartupError(f"Strata cannot drive {path.name} ({own.architecture}) as an MTP head")
    if own != model:
        raise StartupError(f"the head in {path.name} is for another model")
    return path


def open_head(weights: Weights, settings: Settings, options: ContextOptions) -> Head | None:
    """`options` are those of the model's context."""
    if (path := settings.spec_draft_model) is None:
        return None
    own = weights if path == settings.model else _beside(weights, settings, path)
    try:
        if own.hidden_width != weights.hidden_width:
            raise StartupError(f"the head in {path.name} is for another model")
        sequences = settings.parallel + 1
        context = Context(
            own,
            replace(
                options,
                is_head=True,
                sequences=sequences,
                extra_rows=0,
                rollback_tokens=0,
                shadows=0,
                state_copies=0,
                expert_cache_bytes=0,
            ),
        )
    except StartupError:
        if own is not weights:
            own.close()
        raise
    return Head(own, context, fingerprint(files_of(path)), is_apart=own is not weights)


def _beside(weights: Weights, settings: Settings, path: Path) -> Weights:
    """On the GPU that has the model's output."""
    shares = zip(weights.gpus, settings.tensor_split, strict=False)
    with_layers = [gpu for gpu, share in shares if share] or weights.gpus
    device = with_layers[-1].name if weights.gpu_layers else "none"
    alone = Settings(model=path, spec_draft_model=path, device=(device,), rpc=settings.rpc)
    return Weights(replace(alone, load_mode=settings.load_mode), dry_run=weights.is_dry_run)
