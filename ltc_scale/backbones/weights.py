"""A weights file as people hold it: finding the backbone's tensors in it, and accounting for each, both ways."""

import re
import warnings
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ltc_scale.backbones.names import TIMM_NAMES
from ltc_scale.errors import UserError, note
from ltc_scale.text import some

MAX_NESTING = 4
MAX_STAND_INS = 200
PROJECTORS = ("projection_head", "projection", "projector", "predictor", "prototypes")
"""The heads of self-supervised training."""
CLASSIFIERS = ("fc", "head", "head_dist", "heads", "classifier", "linear", "logits", "last_linear", *PROJECTORS)
PREFERRED_COPIES = ("ema", "teacher", "encoder_q", "base_encoder", "online", "state_dict", "model")
"""Where a checkpoint holds the backbone more than once, the copy whose prefix has the first of these words is used."""
_OUR_CARDS = {"weights.safetensors": "model.json", "state.safetensors": "checkpoint.json"}
_TRANSFORMERS_KEY = re.compile(r"(^|\.)(embeddings\.(patch_embeddings?|cls_token)|embedder\.embedder)\b")
_UNKNOWN_GLOBAL = re.compile(r"Unsupported global: GLOBAL (\S+)")
_FILLED_STAND_IN = re.compile(r"Can only (SETITEM|append|extend).*? got <class '[\w.]*Skipped (\S+)'>", re.S)
_SAVE_STATE = "Where it can be loaded, save its state dict with torch.save(model.state_dict(), FILE), and give that."


class _Skipped:
    """Stands in for each object that a checkpoint pickles beside its tensors, so that none of their code runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def refuse_unless_weights_file(name: str, path: Path) -> None:
    cards = ["run.json", *_OUR_CARDS.values()]
    beside_its_card = path.name in _OUR_CARDS and path.with_name(_OUR_CARDS[path.name]).is_file()
    if beside_its_card or any((path / card).is_file() for card in cards) or path.name in cards:
        raise _ours(path)
    if (settings := path / "config.json").is_file() and b'"transformers_version"' in settings.read_bytes():
        raise _of_transformers(name, path)
    if path.is_dir():
        raise UserError(f"model.pretrained: {path} is a folder. Give the weights file in it.")
    if not path.is_file():
        raise UserError(f"model.pretrained: there is no file {path}. Give a weights file, true or false.")


def load_weights(name: str, network: nn.Module, path: Path) -> None:
    """Into a network that is not one of timm's, and has no classifier."""
    tensors = _backbone_tensors(name, network, path)
    last_layer = ["classifier.6"] if name == "alexnet" else CLASSIFIERS
    _account_for(name, path, network, tensors, last_layer)
    network.load_state_dict(tensors, strict=False)


def timm_model_from_file(name: str, fresh: nn.Module, path: Path, options: dict[str, Any]) -> nn.Module:
    """`fresh` is the same model without weights.

    timm renames the tensors of a model's original release and resizes position embeddings, but then passes over
    whatever does not fit. So the account is taken of what it is about to load.
    """
    overlay = {"state_dict": _backbone_tensors(name, fresh, path), "custom_load": False}
    own = timm.models.resolve_pretrained_cfg(name).classifier or ()
    classifiers = [*CLASSIFIERS, *([own] if isinstance(own, str) else own)]

    def account(module: nn.Module, tensors: dict[str, Tensor], prefix: str, *_: object) -> None:
        if not prefix and type(module) is type(fresh):
            for key in _account_for(name, path, module, tensors, classifiers):
                del tensors[key]

    with _before_loading(account):
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)


@contextmanager
def _before_loading(hook: Any) -> Iterator[None]:
    """Call `hook` before a state dict is loaded into any module that is built within the block."""
    with ExitStack() as stack:
        watched: set[nn.Module] = set()

        def watch(parent: nn.Module, *_: object) -> None:
            if parent not in watched:
                watched.add(parent)
                stack.enter_context(parent.register_load_state_dict_pre_hook(hook))

        stack.enter_context(register_module_module_registration_hook(watch))
        yield


def _account_for(
    name: str, path: Path, network: nn.Module, tensors: Mapping[str, Tensor], classifiers: Collection[str]
) -> list[str]:
    """Returns the keys that are rightly left over."""
    wanted = network.state_dict()
    spare = [key for key in tensors if key not in wanted]
    computed = {key for key, _ in network.named_buffers()}
    in_classifier = tuple(f"{layer}." for layer in classifiers)
    faults = {
        # Older files have no count of batches, and nothing reads it.
        "it lacks": [key for key in wanted if key not in tensors and not key.endswith("num_batches_tracked")],
        f"{name} has no place for": [key for key in spare if key not in computed and not key.startswith(in_classifier)],
        "the shape is wrong for": [key for key in wanted if key in tensors and tensors[key].shape != wanted[key].shape],
        "there are NaN or infinite values in": [k for k in wanted if k in tensors and not tensors[k].isfinite().all()],
    }
    if found := "; ".join(f"{fault} {some(keys, 3)}" for fault, keys in faults.items() if keys):
        raise UserError(
            f"{path} does not hold weights for {name}: {found}. Give the state dict of this backbone, whole and "
            "with nothing but a classifier beside it, or set model.backbone to the one that the file is of."
        )
    return spare


def _backbone_tensors(name: str, network: nn.Module, path: Path) -> dict[str, Tensor]:
    """Without the wrappers and prefixes that training programs put round them."""
    groups = dict(_tensor_groups(_read(path)))
    tensors = {wrapper + key: tensor for wrapper, group in groups.items() for key, tensor in group.items()}
    if not tensors:
        raise UserError(f"{path} does not hold a state dict. {_SAVE_STATE}")
    if any(key.startswith("backbone.") and key.endswith(".variances") for key in tensors):
        raise _ours(path)
    wanted = network.state_dict().keys()
    matches = Counter(key[:start] for key in tensors for start in _part_starts(key) if key[start:] in wanted)
    if 2 * max(matches.values(), default=0) < len(wanted) and any(map(_TRANSFORMERS_KEY.search, tensors)):
        raise _of_transformers(name, path)
    if 2 * max(matches.values(), default=0) < len(wanted):
        # The names may be those of the model's original release, which timm knows.
        return timm.models.clean_state_dict(max(groups.values(), key=len))
    prefix = _choose_copy(path, [prefix for prefix, count in matches.items() if count == max(matches.values())])
    if others := [key for key in tensors if not key.startswith(prefix)]:
        note(f"The backbone is '{prefix}*' in {path}. Not used: {some(others, 3)}.")
    # Tensors beside an unprefixed backbone's own dictionary, such as an optimiser's, are no part of it.
    inner = {wrapper + key for wrapper, group in groups.items() if not prefix.startswith(wrapper) for key in group}
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix) and key not in inner}


def _part_starts(key: str) -> list[int]:
    return [0, *(dot.end() for dot in re.finditer(r"\.", key))]


def _choose_copy(path: Path, prefixes: list[str]) -> str:
    for word in PREFERRED_COPIES:
        prefixes = [prefix for prefix in prefixes if re.search(rf"(?<![a-z]){word}(?![a-z])", prefix)] or prefixes
    if len(prefixes) > 1:
        raise UserError(
            f"{path} holds the backbone {len(prefixes)} times, under {some(prefixes)}. "
            "Save the state dict of the one that you want in a file of its own, and give that."
        )
    return prefixes[0]


def _tensor_groups(content: object, wrapper: str = "", depth: int = 0) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each dictionary's tensors, with the keys that lead to it."""
    if isinstance(content, Mapping) and depth <= MAX_NESTING:
        yield wrapper, {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
        for key, value in content.items():
            if "optim" not in str(key):
                yield from _tensor_groups(value, f"{wrapper}{key}.", depth + 1)


def _read(path: Path) -> object:
    """By its content, as a file in a download cache has no suffix."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} does not hold weights: it is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if start[8:9] == b"{":
        return safetensors.torch.load_file(path)
    is_zip = start.startswith(b"PK")
    if not is_zip and not start.startswith(b"\x80"):
        raise UserError(f"{path} does not hold weights: it is neither safetensors nor torch's. Give the right file.")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        content = _load_with_stand_ins(path, names)
    except (UnpicklingError, ValueError):
        raise UserError(
            f"{path} is a pickled whole model, or holds other objects that only running code can load. {_SAVE_STATE}"
        ) from None
    if any(name.startswith("torch.nn.") for name in names) and not any(group for _, group in _tensor_groups(content)):
        raise UserError(f"{path} is a pickled whole model, and loading it would run code. {_SAVE_STATE}")
    return content


def _load_with_stand_ins(path: Path, names: list[str]) -> object:
    """By torch's restricted unpickler, whose errors tell which further objects there are, and which are containers.

    Adds those objects' names to `names`."""
    containers: dict[str, type] = {}
    while True:
        stand_ins: list[Any] = [(_stand_in(name, containers.get(name)), name) for name in names]
        try:
            with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
                return torch.load(path, map_location="cpu", weights_only=True)
        except UnpicklingError as error:
            unknown, filled = _UNKNOWN_GLOBAL.search(str(error)), _FILLED_STAND_IN.search(str(error))
            if len(names) + len(containers) > MAX_STAND_INS:
                raise
            if unknown and unknown[1] not in names:
                names += [unknown[1], f"builtins.{unknown[1]}"]  # The error leaves that module out.
            elif filled and filled[2] not in containers:
                containers[filled[2]] = OrderedDict if filled[1] == "SETITEM" else list
            else:
                raise


def _stand_in(name: str, container: type | None) -> type:
    return type(f"Skipped {name}", (_Skipped,), {"__new__": lambda *_: container()} if container else {})


def _ours(path: Path) -> UserError:
    return UserError(f"{path} is an ltc-scale run or model: give its folder as model.start_from, not model.pretrained.")


def _of_transformers(name: str, path: Path) -> UserError:
    return UserError(
        f"{path} is in the format of the transformers library, whose tensors have other names than timm's. Use timm's "
        f"{TIMM_NAMES.get(name, name)}: leave model.pretrained out, or fetch it with `ltc-scale weights {name} FOLDER`."
    )
