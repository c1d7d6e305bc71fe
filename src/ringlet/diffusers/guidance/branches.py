"""Deciding which branches run each call of one model."""

import functools
import inspect
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves

from ...common.errors import UnsupportedError
from ...common.memory import is_capturing
from ...dispatch.sdpa_watchers import watchers
from ...parallel.agreement import Header
from ...parallel.lockstep import WeightCheck
from ...parallel.same_input import digests_of
from ..caches import reset_caches
from ..outer_call import SPARSE
from . import known_models
from .batches import Batch
from .calls import Call
from .observers import Watching, seems_to_observe
from .outputs import ONE_TENSOR, Form, take_apart
from .pending import pending, wait_for
from .rounds import Rounds
from .survey import Survey

_PLAIN = (Tensor, type(None), bool, int, float, str, torch.dtype, torch.device, range)
_TRIAL = "trial"  # an obstacle that is gone after one call, and isn't logged
_MOST_HEADERS = 1000


class _Pin(NamedTuple):
    """Where a cache's state is kept. With no runners, every branch has all of it."""

    runners: tuple[int, ...] = ()
    batch: int = 1


@dataclass
class Turn:
    """This rank's part in a call."""

    call: Call
    is_ours: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kind: Any  # all that the form of the output may depend on
    form: Form | None
    batch: int
    marks: Any = None  # of the arguments, before the forward
    watching: Watching | None = None


class Branches:
    """A call is `begin`, the forward if it is this branch's, and `end` or `fail`."""

    def __init__(
        self, model: nn.Module, rounds: Rounds, family: list[Any], has_sharded_weights: bool
    ) -> None:
        self.model, self.rounds, self.family = model, rounds, family
        self.has_sharded_weights, self.weights = has_sharded_weights, WeightCheck(model)
        self._name = known_models.name_of(model)
        self._parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        self._survey: Survey | None = None
        self._forms: dict[Any, Form | str] = {}  # by kind of call, or why it can't be shared
        self._observes: dict[int, bool | None] = {}  # by torch's key of a hook
        self._pins: weakref.WeakKeyDictionary[Any, _Pin] = weakref.WeakKeyDictionary()
        self._distrust: str | None = None
        self._said: set[str] = set()
        self._checked: set[str] = set()  # the headers of calls whose input has been compared

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "rounds": self.rounds, "sharded": self.has_sharded_weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Branches.__init__(self, state["model"], state["rounds"], [self], state["sharded"])

    def start_afresh(self) -> None:
        """Drop all that may differ between branches, such as the state of a cache."""
        reset_caches(self.model)
        for learned in (self._pins, self._forms, self._checked):
            learned.clear()

    @torch.compiler.disable
    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Turn | None:
        """None means an ordinary call. Otherwise the lock is held until `end` or `fail`."""
        leaves, rounds = tree_leaves((args, kwargs)), self.rounds
        wait_for(leaves)
        devices = [x.device for x in leaves if isinstance(x, Tensor)]
        device = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
        rounds.lock.acquire()
        try:
            if rounds.is_running or is_capturing(device):
                self._say("it is called within a forward, or within your own CUDA graph")
                rounds.lock.release()
                return None
            rounds.raise_unseen()
            turn = self._place(args, kwargs, device)
            rounds.calls.append(turn.call)
            if turn.is_ours:
                rounds.wait_for_turn()
                assert self._survey
                turn.marks, turn.watching = _marks(turn), Watching(self._survey.hooks)
                rounds.is_running = True
        except BaseException:
            rounds.lock.release()
            raise
        return turn

    @torch.compiler.disable
    def end(self, turn: Turn, output: Any) -> Any:
        call, rounds = turn.call, self.rounds
        try:
            if turn.is_ours:
                self._review(turn, output)
        except BaseException as error:
            self.fail(turn, error)
            raise
        try:
            if call.is_shared:
                assert turn.form
                wait = functools.partial(rounds.collect, call)
                tensors = [pending(call.device, wait) for _ in range(turn.form.count)]
                call.outputs, call.is_list = list(map(weakref.ref, tensors)), turn.form.is_list
                output = turn.form.build(tensors)
            if rounds.free:
                rounds.leave_open()
            else:
                rounds.collect()
            return output
        finally:
            rounds.lock.release()

    @torch.compiler.disable
    def fail(self, turn: Turn, error: BaseException) -> None:
        try:
            self._leave_forward(turn)
            self.rounds.fail(error)
        finally:
            self.rounds.lock.release()

    def _place(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> Turn:
        rounds = self.rounds
        named = [*self._parameters, *map(str, range(len(args)))][: len(args)]
        given = dict(zip(named, args, strict=True)) | kwargs
        given = {name: given[name] for name in self._parameters if name in given} | given
        try:
            survey, kind = self._current_survey(), _kind_of(given)
            known = self._name if known_models.is_known_call(self._name, given) else None
            is_one = known in known_models.RETURN_ONE_TENSOR and given.get("return_dict") is False
            states, form = (
                self._states(survey),
                self._forms.get(kind, ONE_TENSOR if is_one else None),
            )
            pin = next((self._pins[x] for x in states or () if x in self._pins), None)
            may_split = not survey.mixes_samples and (pin is None or pin.batch > 1)
            batch = Batch(known if may_split else None, given)
            parts = min(batch.size, rounds.degree)
            obstacle = self._obstacle(survey, given) or (form if isinstance(form, str) else None)
            if states is None or (parts < rounds.degree and _count_all_calls(survey.caches)):
                obstacle = obstacle or "its cache keeps one state for all calls"
            if form is None and parts < rounds.degree:  # A branch wouldn't know what to return.
                obstacle = obstacle or _TRIAL
            digests = digests_of(_tensors(given)) if rounds.agreement else []
        except Exception as error:
            rounds.family = rounds.family or self.family
            rounds.fail(error)
            raise

        wanted = pin.runners if pin else ()
        if states and not wanted and not obstacle and parts < rounds.degree:
            wanted = tuple((rounds.next_pin + n) % rounds.degree for n in range(parts))
        if rounds.calls and (obstacle or not self._has_room(wanted, parts)):
            rounds.collect()
        if not rounds.calls:
            rounds.family = self.family
            obstacle = rounds.open(obstacle)
        if pin and pin.runners and (obstacle or batch.size != pin.batch):
            rounds.fail(refusal := _cache_is_elsewhere(self.model, obstacle))
            raise refusal
        if obstacle:
            self._say(obstacle)
            runners, size = tuple(range(rounds.degree)), 1
        else:
            runners, size = wanted or tuple(rounds.free[:parts]), batch.size
            if states and not (pin and pin.runners):
                self._pins.update(dict.fromkeys(states, _Pin(runners, size)))
                rounds.next_pin += parts

        def arguments_of(branch: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
            if size == 1:
                return args, kwargs
            own = batch.arguments_of(batch.samples(runners.index(branch), parts))
            return tuple(own.pop(name) for name in named), own

        header = self._header(given, survey, "all" if obstacle else list(runners))
        call = Call(self.model, header, runners, not obstacle, device, digests, True)
        if rounds.agreement:
            call.may_wait = bool(obstacle) or self._may_wait(header, device)
        elif not obstacle:
            call.imitate = functools.partial(self._imitate, arguments_of)
        is_ours = rounds.branch in runners
        own = arguments_of(rounds.branch) if is_ours else ((), {})
        return Turn(call, is_ours, *own, kind, form if isinstance(form, Form) else None, size)

    def _current_survey(self) -> Survey:
        if self._survey is None or not self._survey.is_current():
            self._survey, known = Survey(self.model), self._observes
            self._observes = {
                x.key: known[x.key] if x.key in known else seems_to_observe(x)
                for x in self._survey.hooks
            }
        return self._survey

    def _states(self, survey: Survey) -> list[Any] | None:
        """Those that the caches would use in this call. None if it has no `cache_context`."""
        states = []
        for hook in survey.caches:
            if hasattr(hook, "state_manager"):
                try:
                    states.append(hook.state_manager.get_state())
                except ValueError:
                    return None
            else:
                states.append(hook.state)
                if hook.state.iteration == 0:  # It has been reset, where others are replaced.
                    self._pins.pop(hook.state, None)
        return states

    def _obstacle(self, survey: Survey, given: dict[str, Any]) -> str | None:
        """Why a branch that left this call to another might not do what one process does."""
        if torch.is_grad_enabled():
            return "gradients are on. Call it under torch.no_grad()"
        if watchers():
            return "a TorchFunctionMode or a patch watches torch's attention, and may keep state"
        for name, value in given.items():
            if name.startswith("kv_cache") and known_models.only_reads_cache(self._name, given):
                continue
            is_plain = all(isinstance(x, _PLAIN) for x in tree_leaves(value))
            if not is_plain or ("cache" in name and value is not None):
                return f"its argument {name} may keep state"
        if obstacle := survey.obstacle or self._distrust:
            return obstacle
        for hook in survey.hooks:
            if self._observes[hook.key] is False:
                return f"{hook} does more than observe"
        return _TRIAL if None in self._observes.values() else None

    def _has_room(self, wanted: tuple[int, ...], parts: int) -> bool:
        rounds = self.rounds
        # Branches that gather sharded weights together must be in the same model.
        is_alike = rounds.calls[0].model is self.model or not self.has_sharded_weights
        is_free = len(rounds.free) >= parts and set(wanted) <= set(rounds.free)
        return rounds.family is self.family and is_alike and is_free

    def _header(self, given: dict[str, Any], survey: Survey, runners: Any) -> Header:
        place = next(n for n, x in enumerate(self.family) if x is self)
        fields: dict[str, Any] = {"the model": f"{type(self.model).__name__} number {place + 1}"}
        fields |= {name: (list(x.shape), x.dtype) for name, x in _tensors(given).items()}
        for name, value in given.items():
            if numbers := [x for x in tree_leaves(value) if type(x) in (bool, int, float)]:
                fields[f"the numbers in {name}"] = numbers
        fields["the layers that are skipped"] = survey.skipped_layers
        fields["the IP-Adapter's scales"] = [x.scale for x in survey.ip_adapters]
        if sparse := vars(self.model).get(SPARSE):
            fields |= sparse.settings()
        return Header(fields | {"the branches that run it, which follow from its hooks": runners})

    def _may_wait(self, header: Header, device: torch.device) -> bool:
        """A compiled step doesn't wait for a GPU after its first call, just as its graph can't."""
        if device.type == "cpu" or self.model._compiled_call_impl is None:
            return True
        if len(self._checked) > _MOST_HEADERS:
            self._checked.clear()
        is_new = header.hash not in self._checked
        self._checked.add(header.hash)
        return is_new

    def _imitate(self, arguments_of: Any, branch: int) -> tuple[Any, Callable[[], list[Tensor]]]:
        args, kwargs = arguments_of(branch)
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        first = next((given[x] for x in self._parameters if x in given), None)
        size = id(self.model), *(x.shape for x in tree_leaves(first) if isinstance(x, Tensor))
        return size, lambda: take_apart(self.model._wrapped_call_impl(*args, **kwargs))[1]

    def _leave_forward(self, turn: Turn) -> None:
        self.rounds.is_running = False
        if turn.watching:
            turn.watching.close()

    def _review(self, turn: Turn, output: Any) -> None:
        """Learn from this branch's forward, and refuse it if it did more than was expected."""
        self._leave_forward(turn)
        assert self._survey and turn.watching
        form, tensors = take_apart(output)
        fault = None if form else "it returns an object that can't be sent to another rank"
        if _marks(turn) != turn.marks:
            fault = "it writes to its arguments"
        meddlers = [x for x in self._survey.hooks if turn.watching.observed.get(x.key) is False]
        for key, observed in turn.watching.observed.items():
            self._observes[key] = observed and self._observes[key] is not False
        if not turn.call.is_shared:
            self._forms[turn.kind] = fault or form or ""
            self._pins.update(dict.fromkeys(self._states(self._survey) or (), _Pin()))
            turn.call.results = []
            return
        form = form.for_batch(turn.batch) if form and turn.batch > 1 else form
        if turn.form and form != turn.form:
            fault = fault or "the form of its output has changed"
        self._distrust = fault
        if fault or meddlers:
            raise UnsupportedError(
                f"{type(self.model).__name__} ran on one guidance branch, but "
                f"{fault or f'{meddlers[0]} has changed something'}, which the other branches "
                "missed. Repeat the request: from now on, every branch runs every call."
            )
        turn.form, turn.call.results = form, tensors

    def _say(self, obstacle: str) -> None:
        if obstacle != _TRIAL and obstacle not in self._said:
            self._said.add(obstacle)
            logging.getLogger("ringlet").warning(
                f"Every guidance branch runs this call of {type(self.model).__name__} in full, "
                f"and others like it, because {obstacle}."
            )


def _tensors(given: dict[str, Any]) -> dict[str, Tensor]:
    return {
        f"{name}[{index}]" if index else name: x.detach()
        for name, value in given.items()
        for index, x in enumerate(x for x in tree_leaves(value) if isinstance(x, Tensor))
    }


def _kind_of(given: dict[str, Any]) -> Any:
    """It has no sizes, so that a new size needs no trial."""
    leaves, structure = tree_flatten(given)
    return repr(structure), *(x if type(x) in (bool, str) else type(x) for x in leaves)


def _marks(turn: Turn) -> list[Any]:
    leaves = tree_leaves((turn.args, turn.kwargs))
    versions = [x._version for x in leaves if isinstance(x, Tensor) and not x.is_inference()]
    return [*map(id, leaves), *versions]


def _count_all_calls(caches: list[Any]) -> bool:
    """Pyramid attention broadcast knows nothing of `cache_context`."""
    return any(not hasattr(hook, "state_manager") for hook in caches)


def _cache_is_elsewhere(model: nn.Module, obstacle: str | None) -> UnsupportedError:
    change = "the batch has changed" if obstacle is None else obstacle
    change = "it has a new hook or new arguments" if obstacle == _TRIAL else change
    return UnsupportedError(
        f"The step cache of {type(model).__name__} has its state on some guidance branches only, "
        f"and now {change}. The cache has been reset. Repeat the request, and make such a change "
        "only between requests."
    )
