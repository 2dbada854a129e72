"""Finds one engine's plugins, and gathers what they declare."""

import dataclasses
import logging
import pkgutil
import re
import typing
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

import pluggy

from corellm import compat
from corellm._options import check_value, unknown_argument
from corellm.errors import ModelLoadError, PluginError
from corellm.plugins import hookspecs
from corellm.plugins.context import EngineInfo, PluginContext, Services
from corellm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from corellm._checkpoint import Checkpoint

logger = logging.getLogger("corellm")

_WITHOUT_LM_HEAD = r"(Model|For(Sequence|Token)Classification)$"  # these run on their generator
_OWN_ATTENTION = ("auto", "corellm", "triton", "triton-attn")


@contextmanager
def blame(plugin: str, *passing: type[Exception]) -> Iterator[None]:
    """Put a plugin's name on what it raises, but for the types in `passing`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (PluginError, *passing)):
            raise
        raise PluginError(f"Plugin {plugin!r} failed: {type(error).__name__}: {error}") from error


class _Clash(PluginError):
    """Two plugins claim one name. Neither is more at fault, so this is always fatal."""


class PluginSet:
    """The installed plugins in name order, then those that were asked for."""

    def __init__(
        self,
        asked: Sequence[Any] = (),
        disabled: Collection[str] = (),
        *,
        reserved: Collection[str] = (),
        discover: bool = True,
    ) -> None:
        self._manager = pluggy.PluginManager("corellm")
        self._manager.add_hookspecs(hookspecs)
        self._reserved = reserved
        self.options: dict[str, Any] = {}
        self._contexts: dict[str, PluginContext] = {}
        self.broken: dict[str, str] = {}
        self.models: dict[str, str | type] = {}
        self.parsers: dict[str, list[type]] = {}
        """A tool parser and a reasoning parser may share a name."""
        self._attention_backends: dict[str, str | type] = {}
        self.option_types: dict[str, type] = {}
        self.server_option_types: dict[str, type] = {}
        self.request_fields: dict[str, tuple[Any, Mapping[str, Any]]] = {}  # type and metadata
        self.option_owners: dict[str, str] = {}
        self._owners: dict[str, dict[str, str]] = defaultdict(dict)  # by kind, then by name
        self._default_owners: dict[str, str] = {}  # of architectures that another plugin may take

        installed = _installed() if discover else {}
        for name in disabled:
            if name not in installed:
                raise unknown_argument("plugin to disable", name, installed)
            if name in asked:
                raise ValueError(f"Plugin {name!r} is in both plugins and disable_plugins.")
        for name, target in installed.items():
            if name not in disabled:
                self._add_installed(name, target, required=name in asked)
        for entry in asked:
            if not (isinstance(entry, str) and entry in installed):
                self._add_asked(entry, installed)

    def _add_installed(self, name: str, target: str, required: bool) -> None:
        try:
            with blame(name):
                self.add(name, pkgutil.resolve_name(target))
        except PluginError as error:
            if required or isinstance(error, _Clash):
                raise
            self.broken[name] = str(error)
            logger.warning("%s. Going on without it.", str(error).rstrip("."))

    def _add_asked(self, entry: Any, installed: Collection[str]) -> None:
        plugin = entry
        if isinstance(entry, str):
            try:
                plugin = pkgutil.resolve_name(entry)
            except Exception as error:
                raise PluginError(
                    f"Plugin {entry!r} is not installed (these are: {', '.join(installed)}), "
                    f"and importing it failed: {type(error).__name__}: {error}"
                ) from error
        name = getattr(plugin, "name", None) or getattr(plugin, "__name__", type(plugin).__name__)
        if not self._manager.is_registered(plugin):
            with blame(name):
                self.add(name, plugin)

    def add(self, name: str, plugin: Any) -> None:
        """Register a plugin, or raise and leave nothing of it behind."""
        if self._manager.has_plugin(name):
            other = self._manager.get_plugin(name)
            raise _Clash(f"Two plugins are named {name!r}: {other!r} and {plugin!r}.")
        needed = getattr(plugin, "REQUIRES_CONTRACT", 1)
        if needed > hookspecs.CONTRACT_VERSION:
            raise ValueError(
                f"it needs version {needed} of the plugin contract, and this corellm has "
                f"{hookspecs.CONTRACT_VERSION}. Upgrade corellm."
            )
        plugin = plugin() if isinstance(plugin, type) else plugin
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()  # pluggy takes a misspelt hook silently until now
            if not self._manager.get_hookcallers(plugin):
                raise ValueError("it has no hooks. Mark each with @corellm.plugins.hookimpl.")
            self._declare(name)
        except BaseException:
            self._manager.unregister(name=name)
            raise

    def _declare(self, name: str) -> None:
        models: dict[str, str | type] = {}
        defaults: dict[str, str | type] = {}

        def register_model(architecture: str, model: str | type, *, default: bool = False) -> None:
            (defaults if default else models)[architecture] = model

        self.call(name, "corellm_register_models", register=register_model)
        parsers: dict[str, list[type]] = {}

        def register_parser(name: str, parser: type) -> None:
            parsers.setdefault(name, []).append(parser)

        self.call(name, "corellm_register_parsers", register=register_parser)
        backends: dict[str, str | type] = {}
        self.call(name, "corellm_register_attention_backends", register=backends.__setitem__)
        backends = {_plain(key): backend for key, backend in backends.items()}
        options = self.call(name, "corellm_engine_options")
        server_options = self.call(name, "corellm_server_options")
        fields = _declared(self.call(name, "corellm_request_fields"))
        claims: dict[str, tuple[Iterable[str], Collection[str]]] = {
            "architecture": (models, ()),
            "parser": (parsers, ()),
            "attention backend": (backends, _OWN_ATTENTION),
            "option": ([*_declared(options), *_declared(server_options)], self._reserved),
            "field": (fields, SamplingParams.__annotations__),
        }
        for kind, (names, reserved) in claims.items():
            _claim(self._owners[kind], name, kind, names, reserved)
        self.models = defaults | self.models | models
        self._default_owners = dict.fromkeys(defaults, name) | self._default_owners
        self.parsers |= parsers
        self._attention_backends |= backends
        self.request_fields |= fields
        self.option_owners |= dict.fromkeys(_declared(options), name)
        if options:
            self.option_types[name] = options
        if server_options:
            self.server_option_types[name] = server_options

    def parsers_of(self, kind: type) -> dict[str, Any]:
        """The parsers that are subclasses of `kind`, by their names."""
        return {n: one for n, all_ in self.parsers.items() for one in all_ if issubclass(one, kind)}

    def call(self, name: str, hook: str, **arguments: Any) -> Any:
        """Call one plugin's hook, so that a result or a failure has a known owner."""
        for impl in getattr(self._manager.hook, hook).get_hookimpls():
            if impl.plugin_name == name:
                if impl.wrapper or impl.hookwrapper:
                    raise ValueError(f"{hook} is a wrapper, and corellm's hooks take none.")
                return impl.function(*(arguments[argument] for argument in impl.argnames))
        return None

    def configure(self, given: Mapping[str, Any]) -> None:
        """Check the options that the engine does not know, and hand each to its plugin."""
        accepted = *compat.TUNING_OPTIONS, *compat.SAMPLING_OPTIONS, *compat.CONFIG_OPTIONS
        for name, value in given.items():
            if name in self.option_owners or name in accepted:
                continue
            if name not in compat.NEUTRAL_ENGINE_OPTIONS:
                known = [*self._reserved, *self.option_owners, *compat.ENGINE_OPTIONS]
                raise unknown_argument("engine argument", name, known)
            compat.require_neutral(compat.NEUTRAL_ENGINE_OPTIONS, name, value)
        for plugin, options in self.option_types.items():
            own = {
                name: value
                for name, value in given.items()
                if self.option_owners.get(name) == plugin and value is not None
            }
            declared = _declared(options)
            for name, value in own.items():  # before __post_init__ can trip on a wrong type
                check_value(name, value, declared[name][0], declared[name][1].get("minimum"))
            self.options[plugin] = options(**own)

    def native_architecture(self, checkpoint: "Checkpoint", implementation: str) -> str | None:
        """The registered architecture that runs a checkpoint, if `implementation` allows one."""
        stems = [re.sub(_WITHOUT_LM_HEAD, "", name) for name in checkpoint.architectures]
        related = [stem + head for stem in stems for head in ("ForCausalLM", "LMHeadModel")]
        candidates = checkpoint.architectures + related if implementation != "transformers" else ()
        return next((name for name in candidates if name in self.models), None)

    def model_class(self, checkpoint: "Checkpoint", implementation: str = "auto") -> type:
        """The class for a checkpoint: a registered one, or else what a fallback plugin offers."""
        architectures = checkpoint.architectures
        if native := self.native_architecture(checkpoint, implementation):
            with blame((self._default_owners | self._owners["architecture"])[native]):
                model = self.models[native]
                return pkgutil.resolve_name(model) if isinstance(model, str) else model
        reasons = list(self.broken.values())
        fallbacks = implementation in ("auto", "transformers")
        for name in self.implementing("corellm_fallback_model") if fallbacks else ():
            about = {"architecture": architectures[0], "config": checkpoint.config}
            try:
                with blame(name, ValueError):
                    if model := self.call(name, "corellm_fallback_model", **about):
                        return model
            except ValueError as refusal:
                reasons.append(f"The {name!r} plugin cannot run it: {refusal}")
        raise ModelLoadError(
            f"No plugin provides the architecture {' or '.join(architectures)}. Known: "
            f"{', '.join(sorted(self.models)) or 'none'}. To add one, pip install a plugin for "
            "it, or implement corellm_register_models (docs/plugins.md) and pass plugins=[...]."
            + "".join(f" {error}" for error in reasons)
        )

    def weight_format(self, checkpoint: "Checkpoint", is_draft: bool = False) -> Any:
        """How a checkpoint's matrices are kept, or None if they are plain."""
        if found := self._first_offer("corellm_weight_format", checkpoint, not is_draft):
            return found
        if getattr(checkpoint.config, "quantization_config", None):
            raise ModelLoadError(
                f"{checkpoint.name} has a quantization_config, and no plugin that is in use reads "
                "it." + "".join(f" {error}" for error in self.broken.values())
            )
        return None

    def media_processor(self, checkpoint: "Checkpoint", tokenizer: Any) -> Any:
        """The first that a plugin offers for a checkpoint, or None if it takes only text."""
        return self._first_offer("corellm_input_processor", checkpoint, True, tokenizer=tokenizer)

    def _first_offer(
        self, hook: str, checkpoint: "Checkpoint", with_options: bool, **about: Any
    ) -> Any:
        for name in self.implementing(hook):
            about |= {"config": checkpoint.config, "folder": checkpoint.folder}
            about["options"] = self.options.get(name) if with_options else None
            with blame(name, ValueError):
                if found := self.call(name, hook, **about):
                    return found
        return None

    def attention_backend(self, name: str) -> tuple[str, type] | None:
        """The plugin and the class for the `attention_backend` option, or None for corellm's."""
        if (key := _plain(name)) in _OWN_ATTENTION:
            return None
        if (backend := self._attention_backends.get(key)) is None:
            raise unknown_argument("attention_backend", name, ["auto", *self._attention_backends])
        with blame(plugin := self._owners["attention backend"][key]):
            return plugin, pkgutil.resolve_name(backend) if isinstance(backend, str) else backend

    def build(self, hook: str, engine: EngineInfo, services: Services) -> dict[str, Any]:
        """Call a hook that takes a context, and return the results by plugin name."""
        built = {}
        for name in self.implementing(hook):
            if name not in self._contexts:
                options = self.options.get(name)
                self._contexts[name] = PluginContext(name, engine, options, services)
            with blame(name, ValueError):
                built[name] = self.call(name, hook, context=self._contexts[name])
        return {name: result for name, result in built.items() if result is not None}

    def observers(self, model: str) -> dict[str, Any]:
        found, hook = {}, "corellm_request_observer"
        for name in self.implementing(hook):
            with blame(name, ValueError):
                found[name] = self.call(name, hook, model=model, options=self.options.get(name))
        return {name: observer for name, observer in found.items() if observer is not None}

    def release(self) -> None:
        """Let go of all that the plugins built for the engine."""
        self._contexts.clear()

    def implementing(self, hook: str) -> dict[str, Any]:
        """The plugins that have `hook`, in the order that pluggy calls them, which is its list's
        reverse: `tryfirst` ones, then the latest to load, and `trylast` ones at the end."""
        implementations = reversed(getattr(self._manager.hook, hook).get_hookimpls())
        return {each.plugin_name: each.plugin for each in implementations}


def _plain(name: str) -> str:
    """So that vLLM's FLASH_ATTN is flash-attn."""
    return name.lower().replace("_", "-")


def _installed() -> dict[str, str]:
    targets: dict[str, str] = {}
    for point in sorted(entry_points(group="corellm"), key=lambda point: point.name):
        if targets.setdefault(point.name, point.value) != point.value:
            raise _Clash(
                f"Two installed plugins are named {point.name!r}: {targets[point.name]} and "
                f"{point.value}. Uninstall one."
            )
    return targets


def _declared(fields: type | None) -> dict[str, tuple[Any, Mapping[str, Any]]]:
    if fields is None:
        return {}
    hints = typing.get_type_hints(fields)
    return {field.name: (hints[field.name], field.metadata) for field in dataclasses.fields(fields)}


def _claim(
    owners: dict[str, str], plugin: str, kind: str, names: Iterable[str], reserved: Collection[str]
) -> None:
    for name in names:
        owner = "corellm" if name in reserved else owners.setdefault(name, plugin)
        if owner != plugin:
            raise _Clash(
                f"{owner!r} and {plugin!r} both define the {kind} {name!r}. Leave one plugin "
                "out, with disable_plugins=[...] if it is installed."
            )
