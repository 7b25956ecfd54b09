"""`load`: from a hub name or a folder to an accelerated model, refusing early what cannot work."""

import json
import os
import re
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, StrictDataclassError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from moiety.hf import quantised
from moiety.hf.acceleration import accelerate, check_experts
from moiety.hf.adapting import BIASES
from moiety.hf.files import companion_files, weight_files
from moiety.hf.placement import CPU, candidate_devices, footprint, movable_tensors, place
from moiety.hf.policy import INTEGER_ENCODINGS
from moiety.hf.sources import find_sources
from moiety.hf.stored import METHODS, with_scales
from moiety.hf.weights import Weights
from moiety.storage import MappedFile, check_unused

Source = str | os.PathLike[str]

DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}
_ALIASES = {"kimi_k2": "deepseek_v3"}  # model types whose checkpoints bring a copy of another family's code
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk", "moe_top_k")


def load(
    name_or_folder: Source,
    weights: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
    *,
    mapped: bool | None = None,
    experts_device: torch.device | str | None = None,
) -> PreTrainedModel:
    """Load a transformers MoE model from safetensors files, and accelerate it. Runs no code from the checkpoint.

    `weights` is "int8" or "int4"; it and `dtype` keep the checkpoint's own if None. `mapped` leaves the experts in
    their files, frozen; None does so if a copy would not fit comfortably. `experts_device="cpu"` keeps them off the
    GPU. `device="auto"` takes the GPU if the model fits it, with or else without its experts.
    A dense model (ValueError) and one too large (MemoryError) are refused before any weights are downloaded.
    """
    return Checkpoint(
        name_or_folder, dtype, device, weights=weights, mapped=mapped, experts_device=experts_device
    ).load_model()


class Quantised(NamedTuple):
    """What `quantize` wrote."""

    folder: str
    weights: str
    parameters: int
    bytes: int
    source_bytes: int
    files: list[str]


def quantize(name_or_folder: Source, weights: str, out: Source) -> Quantised:
    """Write the model with "int8" or "int4" weights to the new folder `out`, which `load` maps at once.

    It works on a few rows of one tensor at a time, so the model need not fit in memory.
    """
    if weights not in INTEGER_ENCODINGS:
        raise ValueError(f"weights must be 'int8' or 'int4'; got {weights!r}")
    folder, source = check_unused(out), _Source(name_or_folder, None, weights)
    if source.method == quantised.METHOD:
        raise ValueError(f"{source.name} is already quantised to {weights}")
    others, found = companion_files(source.name), source.open()
    quantised.write_weights(out, found, weights, others)
    return Quantised(
        str(folder),
        weights,
        sum(entry.empty.numel() for entry in found.entries if isinstance(entry.empty, torch.nn.Parameter)),
        (folder / quantised.FILE).stat().st_size,
        sum(os.path.getsize(file.path) for file in found.files),
        sorted(path.name for path in folder.iterdir()),
    )


class _Source:
    """A model that Moiety can run, as far as its config tells."""

    def __init__(self, name_or_folder: Source, dtype: torch.dtype | str | None, weights: str | None) -> None:
        if weights not in (None, *INTEGER_ENCODINGS):
            raise ValueError(f"weights must be None, 'int8' or 'int4'; got {weights!r}")
        if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}")
        self.name = os.path.expanduser(name_or_folder)
        self.config = _load_config(self.name)
        self.model_class = _model_class(self.config)
        self.dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype or self.config.dtype
        self.quantization = _quantization(self.name, self.config)
        self.method, self.weights = self.quantization.get("quant_method"), weights
        if self.method == quantised.METHOD:
            quantised.check_settings(self.name, self.quantization, weights)
            self.weights = None  # nothing is left to do
        elif weights and self.method not in (None, *METHODS):
            raise ValueError(f"{self.name} is quantised with {self.method}, which Moiety cannot turn into {weights}")
        # With no dtype on record, the model takes that of the weights: assume the smaller.
        self._skeleton = self._build(self.dtype or torch.bfloat16)
        try:
            check_experts(self._skeleton)
            _check_top_k(self._skeleton)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def _build(self, dtype: torch.dtype) -> PreTrainedModel:
        """The model on the meta device, with the dtypes that `from_pretrained` would give its tensors."""
        config = deepcopy(self.config)
        for each in (config, config.get_text_config(decoder=True)):
            vars(each).pop("quantization_config", None)
        config.name_or_path = self.name
        try:
            with torch.device("meta"):
                model = self.model_class._from_config(config, dtype=dtype)
        except KeyError as error:
            raise ValueError(
                f"{self.name}: {CONFIG_NAME} has a setting that transformers does not know: {error}"
            ) from error
        patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
        for name, tensor in model.state_dict(keep_vars=True).items():
            is_kept = name.endswith(BIASES) or any(re.search(pattern, name) for pattern in patterns)
            if is_kept and tensor.dtype in (torch.bfloat16, torch.float16):
                tensor.data = tensor.data.float()
        return model

    def _map_files(self) -> list[MappedFile]:
        own_file = quantised.FILE if self.method == quantised.METHOD else None
        return [MappedFile(path) for path in weight_files(self.name, self.config, own_file)]

    def open(self) -> Weights:
        files = self._map_files()
        if self.method == quantised.METHOD:
            tensors = quantised.read_tensors(files[0])
        else:
            tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
        floats = (tensor.dtype for tensor in tensors.values() if type(tensor) is torch.Tensor)
        dtype = self.dtype or next((each for each in floats if each in DTYPES.values()), torch.bfloat16)
        model = self._build(dtype)
        try:
            if self.method in METHODS:
                tensors = with_scales(tensors, self.quantization)
            sources = find_sources(model, tensors, is_converted=self.method == quantised.METHOD)
            return Weights(model, sources, files, self.weights)
        except ValueError as error:
            raise ValueError(f"{self.name} has weights that do not match its config: {error}") from None


class Checkpoint(_Source):
    """A model that Moiety can run and that fits the device, as far as its config tells. No weights are read yet."""

    def __init__(
        self,
        name_or_folder: Source,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str = "cpu",
        *,
        weights: str | None = None,
        mapped: bool | None = None,
        experts_device: torch.device | str | None = None,
    ) -> None:
        if not (mapped is None or isinstance(mapped, bool)):
            raise ValueError(f"mapped must be None, True or False; got {mapped!r}")
        if experts_device not in (None, "cpu", CPU):
            raise ValueError(f"experts_device must be None or 'cpu'; got {experts_device!r}")
        devices = candidate_devices(device)
        super().__init__(name_or_folder, dtype, weights)
        self._is_foreign = self.method not in (None, quantised.METHOD, *METHODS)  # only transformers can read it
        if self._is_foreign and experts_device:
            raise ValueError(f"{self.name} is quantised with {self.method}, so experts_device must be None")
        split = True if experts_device else None if device == "auto" and not self._is_foreign else False
        encoding = self.quantization["weights"] if self.method == quantised.METHOD else weights
        self._size = footprint(self._skeleton, encoding, self.quantization)
        try:
            can_map = not (self.weights or self._is_foreign)
            self.device, self.experts_device, self.mapped = place(
                self.name, self._size, devices, split, can_map and mapped
            )
        except MemoryError as error:
            if self.weights:
                raise MemoryError(f"{error}; `moiety quantize` writes a folder whose experts need none") from None
            raise

    def load_model(self) -> PreTrainedModel:
        if self._is_foreign or not (self.method or self.weights or self.mapped or self.experts_device != self.device):
            return accelerate(self.load_stock_model())
        weights = self.open()
        if self.mapped:  # a few families store their experts in an order that has to be copied
            mapped = sum(entry.empty.nbytes for entry in weights.entries if entry.can_stay_mapped)
            if not self.method and mapped < self._size.experts:
                size = self._size._replace(experts=mapped, movable=min(mapped, self._size.movable))
                place(self.name, size, [self.device], self.experts_device != self.device, True)
        devices = dict.fromkeys(movable_tensors(weights.model), self.experts_device)
        model = weights.fill(devices, self.device, self.mapped)
        if model.can_generate():
            model.generation_config = _generation_config(self.name)
        return quantised.guard_saving(accelerate(model))

    def load_stock_model(self) -> PreTrainedModel:
        """The model as transformers runs it."""
        if self.method == quantised.METHOD:
            raise ValueError(f"{self.name} was quantised by Moiety, so transformers alone cannot run it")
        weight_files(self.name, self.config)
        try:
            model, report = _keeping_biases(self._skeleton).from_pretrained(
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
            self._map_files()  # names the file
            raise OSError(f"{self.name} has a damaged weights file: {error}") from error
        except RuntimeError as error:
            if "conversion of the weights" not in str(error):  # an expert is missing or misshapen
                raise
            self.open()  # names it
            raise ValueError(f"{self.name} has weights that do not match its config") from error
        model.__class__ = self.model_class
        # transformers would fill these with random numbers.
        unfilled = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
        if unfilled:
            if not self._is_foreign:
                self.open()  # names it as the file does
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
    is_alias = isinstance(kind, str) and kind in _ALIASES and kind not in transformers.CONFIG_MAPPING
    if not (is_alias or (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING)):
        raise ValueError(
            f"{name} has the model type {kind!r}, which transformers {transformers.__version__} does not know, "
            "and Moiety runs no code from a checkpoint"
        )
    try:
        if is_alias:
            settings["model_type"] = _ALIASES[settings["model_type"]]
            config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        else:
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
    biases = {name.rpartition(".")[2] for name in skeleton.state_dict() if name.endswith(BIASES)}
    if biases.issubset(kept):
        return cls
    return type(cls.__name__, (cls,), {"__module__": cls.__module__, "_keep_in_fp32_modules_strict": {*kept, *biases}})


def _quantization(name: str, config: PreTrainedConfig) -> dict[str, Any]:
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True)))
    settings: object = next(filter(None, found), {})
    if not isinstance(settings, dict):
        raise ValueError(f"{name}: {CONFIG_NAME} has a bad setting: quantization_config is {settings!r}")
    return {"quant_method": "an unnamed method"} | settings if settings else {}


def _generation_config(name: str) -> GenerationConfig:
    if cached_file(name, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
        return GenerationConfig.from_pretrained(name)
    return GenerationConfig.from_pretrained(name, config_file_name=CONFIG_NAME, _from_model_config=True)
