"""`load`: from a hub name or a folder to an accelerated model, refusing early what cannot work."""

import json
import os
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, StrictDataclassError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from moiety.hf.acceleration import accelerate, check_experts
from moiety.hf.adapting import BIASES
from moiety.hf.memory import free_memory
from moiety.hf.policy import quantize_model

Source = str | os.PathLike[str]

DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk", "moe_top_k")


def load(
    name_or_folder: Source,
    weights: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
) -> PreTrainedModel:
    """Load a transformers MoE model from safetensors files, and accelerate it. Runs no code from the checkpoint.

    `weights=None` and `dtype=None` keep the checkpoint's own. `device="auto"` takes the GPU if the model fits it.
    A dense model (ValueError) and one too large (MemoryError) are refused before any weights are downloaded.
    """
    if weights not in (None, "int8", "int4"):
        raise ValueError(f"weights must be None, 'int8' or 'int4'; got {weights!r}")
    model = Checkpoint(name_or_folder, dtype, device).load_model()
    if weights is not None:
        quantize_model(model, weights)
    return model


class Checkpoint:
    """A model that Moiety can run and that fits the device, as far as its config tells. No weights are read yet."""

    def __init__(
        self, name_or_folder: Source, dtype: torch.dtype | str | None = None, device: torch.device | str = "cpu"
    ) -> None:
        if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}")
        devices = candidate_devices(device)
        self.name = os.path.expanduser(name_or_folder)
        self.config = _load_config(self.name)
        self.model_class = _model_class(self.config)
        self.dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype or self.config.dtype
        try:
            with torch.device("meta"):
                # With no dtype on record, transformers takes that of the weights: assume the smaller.
                skeleton = self.model_class._from_config(deepcopy(self.config), dtype=self.dtype or torch.bfloat16)
        except KeyError as error:
            raise ValueError(
                f"{self.name}: {CONFIG_NAME} has a setting that transformers does not know: {error}"
            ) from error
        try:
            check_experts(skeleton)
            _check_top_k(skeleton)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        self._loader = _keeping_biases(skeleton)
        self.device = _first_that_fits(self.name, sum(weight.nbytes for weight in skeleton.parameters()), devices)

    def load_model(self) -> PreTrainedModel:
        return accelerate(self.load_stock_model())

    def load_stock_model(self) -> PreTrainedModel:
        """The model as transformers runs it."""
        _check_safetensors(self.name, self.config)
        try:
            model, report = self._loader.from_pretrained(
                self.name,
                config=self.config,
                dtype=self.dtype or "auto",
                device_map=None if self.device.type == "cpu" else self.device,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # to name them below
                output_loading_info=True,
            )
        except SafetensorError as error:
            raise OSError(f"{self.name} has a damaged weights file: {error}") from error
        except RuntimeError as error:
            if "conversion of the weights" not in str(error):  # an expert is missing or misshapen
                raise
            raise ValueError(f"{self.name} has weights that do not match its config") from error
        model.__class__ = self.model_class
        # transformers would fill these with random numbers.
        unfilled = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
        if unfilled:
            others = f" and {len(unfilled) - 1} more" if len(unfilled) > 1 else ""
            raise ValueError(f"{self.name} has no weights of the shape that its config asks for {unfilled[0]}{others}")
        return model

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, config=self.config, trust_remote_code=False)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise OSError(f"{self.name} has no tokenizer that loads: {error}") from error
        # Without its files, a tokenizer still loads, with little but its special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise OSError(f"{self.name} has no tokenizer files")
        return tokenizer


def _load_config(name: str) -> PreTrainedConfig:
    try:
        settings = json.loads(Path(_config_file(name)).read_text("utf-8"))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{name}: {CONFIG_NAME} is not valid JSON: {error}") from None
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{name} has the model type {kind!r}, which transformers {transformers.__version__} does not know, "
            "and Moiety runs no code from a checkpoint"
        )
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (StrictDataclassError, AttributeError) as error:
        raise ValueError(f"{name}: {CONFIG_NAME} has a bad setting: {error}") from error
    config._attn_implementation = config._experts_implementation = None  # these can name code on the hub
    return config


def _config_file(name: str) -> str:
    if os.path.isdir(name):
        if not os.path.isfile(path := os.path.join(name, CONFIG_NAME)):
            raise FileNotFoundError(f"the folder {name} has no {CONFIG_NAME}, so it holds no model")
        return path
    if os.path.exists(name):
        raise NotADirectoryError(f"{name} is a file; give the model's folder")
    try:
        validate_repo_id(name)
        return cached_file(name, CONFIG_NAME)
    except HFValidationError:
        raise FileNotFoundError(f"no model at {name!r}: it is neither a folder nor a name on the hub") from None
    except OSError as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise PermissionError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
        if isinstance(error.__cause__, RepositoryNotFoundError):
            reason = "the hub has no such model (for a private one, run `hf auth login`)"
        else:
            reason = f"the hub did not supply it ({str(error).strip().splitlines()[0]})"
        raise FileNotFoundError(f"no model at {name}: it is not a folder, and {reason}") from error


def _model_class(config: PreTrainedConfig) -> Any:
    """The class that saved the checkpoint, or else the family's class for generating text."""
    for name in config.architectures or ():
        saved = getattr(transformers, name, None) if name.isidentifier() else None
        if isinstance(saved, type) and getattr(saved, "config_class", None) is type(config):
            return saved
    for classes in (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"transformers has no model class for the type {config.model_type!r}")


def _check_top_k(skeleton: PreTrainedModel) -> None:
    """transformers builds such a model, and fails in its first forward pass."""
    config = skeleton.config.get_text_config()
    settings = vars(getattr(config, "ffn_config", config))  # DBRX
    counts = [vars(module).get(name) for module in skeleton.modules() for name in ("num_experts", "n_routed_experts")]
    experts = max((count for count in counts if isinstance(count, int)), default=None)
    for name in _TOP_K:
        if experts is not None and isinstance(top_k := settings.get(name), int) and top_k > experts:
            raise ValueError(f"{CONFIG_NAME} sets {name} to {top_k}, but a layer has only {experts} experts")


def _keeping_biases(skeleton: PreTrainedModel) -> Any:
    """The class to load with. A few families would round their selection bias, and so undo its last updates."""
    cls, kept = type(skeleton), skeleton._keep_in_fp32_modules_strict or ()
    narrow = {
        name.rpartition(".")[2]
        for name, tensor in skeleton.state_dict().items()
        if name.endswith(BIASES) and tensor.dtype.itemsize < 4
    }
    if narrow.issubset(kept):
        return cls
    return type(cls.__name__, (cls,), {"__module__": cls.__module__, "_keep_in_fp32_modules_strict": {*kept, *narrow}})


def candidate_devices(device: torch.device | str) -> list[torch.device]:
    cpu = torch.device("cpu")
    if device == "auto":
        return [torch.device("cuda"), cpu] if torch.cuda.is_available() else [cpu]
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be auto or a torch device such as cpu or cuda:0; got {device!r}") from None
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        if present is None or present.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
            raise ValueError(f"the device {device} is not available")
    return [device]


def _first_that_fits(name: str, size: int, devices: list[torch.device]) -> torch.device:
    shortfalls = []
    for device in devices:
        free = free_memory(device)
        # Where there is another choice, leave room for the activations and the cache.
        if free is None or size * (1 if device is devices[-1] else 1.15) <= free:
            return device
        shortfalls.append(f"{device} has {free / 1e9:.1f} GB free")
    raise MemoryError(f"{name} needs {size / 1e9:.1f} GB of memory for its weights, but {' and '.join(shortfalls)}")


def _check_safetensors(name: str, config: PreTrainedConfig) -> None:
    """transformers would unpickle a file that the config or the index names, even when asked for safetensors."""
    named = getattr(config, "transformers_weights", None)
    for entry in [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]:
        if not entry.endswith((".safetensors", ".safetensors.index.json")):
            break
        path = cached_file(name, entry, _raise_exceptions_for_missing_entries=False)
        if path is None:
            continue
        files = (
            json.loads(Path(path).read_bytes()).get("weight_map", {}).values() if entry.endswith("json") else [entry]
        )
        if files and all(file.endswith(".safetensors") for file in files):
            return
        break
    raise OSError(f"{name} has no weights in safetensors files, and Moiety loads no pickles")
