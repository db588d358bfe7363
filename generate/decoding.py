"""How to decode: what the user sets, and the complete settings that follow from it. Imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from ..errors import InputError
from ..flags import flag

if TYPE_CHECKING:
    from torch import Tensor

# (the prompt's ids and those generated so far, logits [vocabulary]) -> logits [vocabulary]
LogitsProcessor = Callable[[list[int], "Tensor"], "Tensor"]

COLDEST = 1e-6  # a lower temperature counts as 0: dividing by it could overflow
_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p")
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (Integral, 1, 10**9),
    "min_new_tokens": (Integral, 0, 10**9),
    "temperature": (Real, 0, 10**6),
    "top_k": (Integral, 0, 10**12),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.001, 10**6),
    "num_beams": (Integral, 1, 1024),
    "length_penalty": (Real, -20, 20),
    "num_return_sequences": (Integral, 1, 100_000),
    "seed": (Integral, 0, 2**64 - 1),
}


@dataclass(frozen=True, kw_only=True)
class DecodingFlags:
    """The part of `Decoding` that a command line can set."""

    max_new_tokens: int | None = flag(None, help="The most tokens to generate. Default: the model's, or 512.")
    min_new_tokens: int | None = flag(None, help="Rule out the stop tokens until this many tokens are written.")
    do_sample: bool | None = flag(None, help="Sample, or take the best token. Any sampling flag turns it on.")
    temperature: float | None = flag(None, help="Divide the logits by this. 0 is greedy.")
    top_k: int | None = flag(None, help="Sample among the k best tokens. 0 is off.")
    top_p: float | None = flag(None, help="Sample among the fewest tokens whose mass reaches p. 1 is off.")
    min_p: float | None = flag(None, help="Sample among tokens at least p times as likely as the best. 0 is off.")
    repetition_penalty: float | None = flag(None, help="Above 1, tokens already seen become less likely.")
    penalize_prompt: bool = flag(True, help="Whether the repetition penalty counts the prompt's tokens as seen.")
    num_beams: int | None = flag(None, help="Above 1, run a beam search of this width.")
    length_penalty: float | None = flag(None, help="A beam scores log-probability / length ** this. Default: 1.")
    early_stopping: bool | Literal["never"] | None = flag(
        None, help="End a beam search once num_beams beams are done (True), once none seems able to win, or none can."
    )
    num_return_sequences: int | None = flag(None, help="How many samples, or best beams, to return.")
    with_greedy: bool = flag(False, help="Return the greedy answer too, ahead of the samples.")
    seed: int | None = flag(None, help="Makes samples repeatable.")
    stop: Sequence[str] = flag((), help="Texts that end an answer and are left out of it.")
    explain: bool = flag(False, help="Record what each filter did at each step, or which beams survived.")

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
                noun = "a whole number" if kind is Integral else "a number"
                raise InputError(f"{name} must be {noun} from {low:,} to {high:,}, not {value!r}.")
        if self.do_sample not in (None, True, False):
            raise InputError(f"do_sample must be True or False, not {self.do_sample!r}.")
        if self.early_stopping not in (None, True, False, "never"):
            raise InputError(f"early_stopping must be True, False or 'never', not {self.early_stopping!r}.")
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"stop must hold texts that are not empty, not {self.stop!r}.")

    def decoding(self) -> "Decoding":
        return Decoding(**{field.name: getattr(self, field.name) for field in fields(DecodingFlags)})


@dataclass(frozen=True, kw_only=True)
class Decoding(DecodingFlags):
    """How to answer one prompt. Names and meanings are transformers'; fields left unset come from the model."""

    logits_processor: LogitsProcessor | None = None  # runs after the repetition penalty, before the temperature
    output_scores: bool = False
    output_hidden_states: bool = False


@dataclass(frozen=True)
class Settings:
    """A `Decoding` with nothing left unset. The defaults are for what neither the user nor the model sets."""

    asked: Decoding
    max_new_tokens: int = 512
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    num_return_sequences: int = 1


def resolve(asked: Decoding, generation_config: Mapping[str, Any]) -> Settings:
    """Fill what `asked` leaves unset from the model's generation_config.json, and refuse what cannot be done."""
    names = [field.name for field in fields(Settings) if field.name != "asked"]
    given = {name: value for name in names if (value := getattr(asked, name)) is not None}
    inherited = {
        name: value for name in names if name not in given and (value := generation_config.get(name)) is not None
    }
    try:
        Decoding(**inherited)
    except InputError as error:
        raise InputError(f"The model's generation_config.json: {error}") from error

    # The method that the user implies wins over the model's.
    wants_beams = given.get("num_beams", 1) > 1
    wants_several = not wants_beams and (asked.with_greedy or given.get("num_return_sequences", 1) > 1)
    if given.get("do_sample", wants_several or any(name in given for name in _SAMPLING_FIELDS)):
        inherited |= {"do_sample": True, "num_beams": 1}
    elif wants_beams:
        inherited["do_sample"] = False
    elif inherited.get("do_sample") and "do_sample" not in given:
        inherited["num_beams"] = 1
    settings = Settings(asked, **inherited | given)
    if settings.temperature < COLDEST:
        settings = replace(settings, do_sample=False)
    if "max_new_tokens" not in given:
        settings = replace(settings, max_new_tokens=max(settings.max_new_tokens, settings.min_new_tokens))
    _check_combination(settings)
    return settings


def _check_combination(settings: Settings) -> None:
    beams, count = settings.num_beams, settings.num_return_sequences
    if settings.min_new_tokens > settings.max_new_tokens:
        raise InputError(
            f"min_new_tokens ({settings.min_new_tokens}) exceeds max_new_tokens ({settings.max_new_tokens})."
        )
    if settings.do_sample and beams > 1:
        raise InputError(f"Beam search does not sample: drop num_beams, or do_sample, {', '.join(_SAMPLING_FIELDS)}.")
    if settings.asked.with_greedy and not settings.do_sample:
        raise InputError("with_greedy needs sampling, which do_sample, temperature or num_beams has turned off.")
    if not settings.do_sample and count > beams:
        raise InputError(
            f"num_return_sequences ({count}) exceeds num_beams ({beams}). Greedy decoding has one answer and "
            "beam search one per beam: raise num_beams, or sample with a temperature above 0."
        )
