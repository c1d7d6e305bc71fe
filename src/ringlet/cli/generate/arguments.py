"""From a prompt's settings to a pipeline's arguments. It needs the class, and no weights."""

import difflib
import inspect
import math
import re
from typing import Any, NamedTuple

from diffusers.utils import load_image, load_video

from ...common.errors import one_line
from ...diffusers.components import FRAME_ARGUMENTS
from ...shapes.model import ShapesPipeline
from ...shapes.pictures import read_prompt
from .prompts import Typed

# Each flag that stands for an argument, and the names that pipelines have for it.
_FLAGS = {
    "prompt": ("prompt",),
    "negative_prompt": ("negative_prompt",),
    "image": ("image", "control_image"),
    "mask": ("mask_image", "mask"),
    "guidance": ("guidance_scale",),
    "steps": ("num_inference_steps",),
    "height": ("height",),
    "width": ("width",),
    "frames": FRAME_ARGUMENTS,
}
_OURS = {"generator": "Use --seed", "output_type": "Use --output", "return_dict": "Leave it out"}
# These pipelines default an input to None, and then fail without it.
_NEEDED_BY = {
    "image": "Img2Img|Inpaint|Fill|ImageToVideo|Pix2Pix|Upscale|(Qwen|LongCat)ImageEdit|Layered",
    "mask_image": "Inpaint|Fill",
    "control_image": "Control",
    "video": "VideoToVideo",
}
_TYPES = {"str": str, "int": int, "float": float, "bool": bool, "list": list, "dict": dict}


class Task(NamedTuple):
    """What a class of pipeline takes, as plain data."""

    name: str
    defaults: dict[str, Any]
    required: list[str]
    annotations: dict[str, str]
    loads_lora: bool

    @classmethod
    def of(cls, kind: type) -> "Task":
        _, *all_of_them = inspect.signature(kind.__call__).parameters.values()
        named = [x for x in all_of_them if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        needed = [name for name, pattern in _NEEDED_BY.items() if re.search(pattern, kind.__name__)]
        return cls(
            kind.__name__,
            {x.name: None if x.default is x.empty else x.default for x in named},
            [x.name for x in named if x.default is x.empty or x.name in needed],
            {x.name: str(x.annotation) for x in named},
            hasattr(kind, "load_lora_weights"),
        )

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in self.defaults), None)

    @property
    def is_video(self) -> bool:
        return bool(self.first_of(*FRAME_ARGUMENTS))

    @property
    def rate_argument(self) -> str | None:
        """Of a model that makes sound, whose length follows from the frame rate."""
        has_sound = self.first_of("audio_latents", "sound_latents")
        return has_sound and self.first_of("frame_rate", "fps")


class Call(NamedTuple):
    arguments: dict[str, Any]
    seed: int
    fps: float | None


def call_for(task: Task, settings: dict[str, Any], is_whole: bool = True) -> Call:
    """Unless `is_whole`, a line of a file may still add what is lacking."""
    settings = {name: x for name, x in settings.items() if x is not None}
    seed, fps = (_whole(name, settings.pop(name, None)) for name in ("seed", "fps"))
    arguments = {}
    for key, value in settings.items():
        name = _argument_for(task, key, value)
        arguments[name] = _value_of(task, name, _label(key), value)
    if rate := task.rate_argument:
        fps = arguments.setdefault(rate, fps or task.defaults[rate])
    if is_whole:
        _check_inputs(task, arguments)
        _check_guidance(task, arguments)
    return Call(arguments, seed or 0, fps)


def _label(key: str) -> str:
    return f"--{key.replace('_', '-')}" if key in _FLAGS else key


def _whole(name: str, value: Any) -> int | None:
    value = value.parsed() if isinstance(value, Typed) else value
    least = int(name != "seed")
    if value is not None and (type(value) is not int or not least <= value < 2**63):
        raise ValueError(f"{name} is {value!r}. Write a whole number, {least} or more.")
    return value


def _argument_for(task: Task, key: str, value: Any) -> str:
    if key in _OURS:
        raise ValueError(f"{key} is {value!r}, which the command sets itself. {_OURS[key]}.")
    if key == "guidance" and _guides_by_true_cfg(task):
        return "true_cfg_scale"
    if name := task.first_of(*_FLAGS.get(key, (key,))):
        return name
    if key == "prompt":
        raise ValueError(f"A {task.name} takes no prompt. Name a model that draws from one.")
    if key == "frames":
        raise ValueError(f"--frames is {value}, but this model makes images. Leave it out.")
    similar = difflib.get_close_matches(key, [*task.defaults, *_FLAGS], 1)
    advice = "Leave it out" if key in _FLAGS or not similar else f"You may mean {similar[0]}"
    raise ValueError(f"{_label(key)} is {value!r}, which a {task.name} doesn't take. {advice}.")


def _guides_by_true_cfg(task: Task) -> bool:
    """As Qwen-Image does, which ignores its `guidance_scale`."""
    return (task.defaults.get("true_cfg_scale") or 1) > 1


def _value_of(task: Task, name: str, label: str, value: Any) -> Any:
    words = set(re.findall(r"\w+", task.annotations[name].lower()))
    if isinstance(value, Typed):
        value = str(value) if "str" in words and not words & {"dict", "int"} else value.parsed()
    if re.fullmatch(r"(\w+_)?(images?|mask|video)", name) and isinstance(value, (str, list)):
        return _read(label, value, load_video if name.endswith("video") else load_image)
    if name in ("num_inference_steps", "height", "width", *FRAME_ARGUMENTS):
        return _whole(label, value)
    if isinstance(value, float) and math.isnan(value):  # A pipeline would silently not guide.
        raise ValueError(f"{label} is NaN. Write a number, or leave it out.")
    # An annotation that has more than these says too little to refuse anything.
    if words <= {*_TYPES, "class", "typing", "optional", "union", "none", "nonetype"}:
        allowed = {_TYPES[word] for word in words & {*_TYPES}}
        allowed |= {int, float} if allowed & {int, float} else set()
        if value is not None and allowed and type(value) not in allowed:
            kinds = " or ".join(sorted(words & {*_TYPES}))
            raise ValueError(f"{label} is {value!r}. Write a value of type {kinds}.")
    return value


def _read(label: str, files: Any, load: Any) -> Any:
    if isinstance(files, list):
        found = [_read(label, file, load) for file in files]
        return found[0] if len(found) == 1 else found
    try:
        return load(files)
    except Exception as error:
        advice = "Name the file of a picture or a video."
        raise ValueError(f"{label} {files} didn't load. {advice} {one_line(error)}") from error


def _check_inputs(task: Task, arguments: dict[str, Any]) -> None:
    for name in dict.fromkeys(["prompt", *task.required]):
        if name not in arguments and name not in _OURS:
            flags = [key for key, names in _FLAGS.items() if task.first_of(*names) == name]
            way = _label(flags[0]) if flags else f"--set {name}=..."
            raise ValueError(f"A {task.name} needs {name}. Add {way}.")
    if task.name == ShapesPipeline.__name__:
        read_prompt(arguments["prompt"])


def _check_guidance(task: Task, arguments: dict[str, Any]) -> None:
    """A pipeline silently drops a negative prompt without guidance, and some do the reverse."""
    if (name := task.first_of("true_cfg_scale", "guidance_scale")) is None:
        return
    if _guides_by_true_cfg(task) and (arguments.get(name) or 1) > 1:
        arguments.setdefault("negative_prompt", " ")
    scale = arguments.get(name, task.defaults[name])
    if "negative_prompt" in arguments and isinstance(scale, (int, float)) and scale <= 1:
        is_flag = name == "guidance_scale" or _guides_by_true_cfg(task)
        raise ValueError(
            f"--negative-prompt is {arguments['negative_prompt']!r}, but {name} is {scale}, so it "
            f"would do nothing. Add {'--guidance 4' if is_flag else f'--set {name}=4'}."
        )
