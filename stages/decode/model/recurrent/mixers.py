"""Finds a model's recurrent layers, and replaces them by modules that keep a state for each sequence of a batch."""

from torch import nn

from .gated_delta import GatedDeltaNet
from .layer import Mixer, RecurrentLayer
from .mamba2 import Mamba2
from .short_conv import ShortConv

_MIXERS: tuple[type[Mixer], ...] = (GatedDeltaNet, ShortConv, Mamba2)


def _find(decoder: nn.Module) -> dict[str, type[Mixer] | None]:
    """Every recurrent layer has a convolution. Configurations give one name to several kinds, so that is no guide."""
    owners = [name.rpartition(".")[0] for name, module in decoder.named_modules() if isinstance(module, nn.Conv1d)]
    return {
        name: next((kind for kind in _MIXERS if kind.can_replace(decoder.get_submodule(name))), None) for name in owners
    }


def has_recurrent_layers(decoder: nn.Module) -> bool:
    return bool(_find(decoder))


def unserved_mixer(decoder: nn.Module) -> str | None:
    """The class of a recurrent layer that is of no known kind."""
    return next((type(decoder.get_submodule(name)).__name__ for name, kind in _find(decoder).items() if not kind), None)


def replace_mixers(decoder: nn.Module) -> list[RecurrentLayer]:
    layers: list[RecurrentLayer] = []
    for name, kind in _find(decoder).items():
        assert kind is not None
        mixer = kind(decoder.get_submodule(name))
        mixer.index = len(layers)
        decoder.set_submodule(name, mixer)
        layers.append(mixer.layer)
    return layers
