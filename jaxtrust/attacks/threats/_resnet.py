"""The default feature network of LPIPS: timm's ImageNet ResNet-18, run without PyTorch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxtrust.attacks.threats._model import Image
from jaxtrust.core import InputError
from jaxtrust.models import OPS, import_extra

HUB_NAME = "timm/resnet18.a1_in1k"

_MEAN, _STD = np.float32([[[[0.485, 0.456, 0.406]]], [[[0.229, 0.224, 0.225]]]])[:, None]

Layers = dict[str, tuple[Array, Array]]


@functools.cache
def load_resnet() -> Layers:
    """Gives each convolution's kernel and bias, with its batch norm folded in."""
    hub = import_extra("huggingface_hub", "hub")
    reader = import_extra("safetensors.numpy", "hub")
    try:
        cached = hub.try_to_load_from_cache(HUB_NAME, "model.safetensors")
        is_cached = isinstance(cached, str)
        path = cached if is_cached else hub.hf_hub_download(HUB_NAME, "model.safetensors")
        stored = reader.load_file(path)
    except Exception as error:
        raise InputError(
            f"Cannot get LPIPS's feature network, {HUB_NAME}, from the Hugging Face hub "
            f"({type(error).__name__}). Check the connection, or give a network of your own "
            "(--lpips-network FILE)."
        ) from error
    names = [key.removesuffix(".weight") for key, value in stored.items() if value.ndim == 4]
    return {name: _folded(stored, name) for name in names}


def resnet_maps(layers: Layers, image: Image) -> list[Array]:
    """Gives the ReLU outputs of the stem and of the four stages, at the image's own size."""
    rgb = image[..., :3] if image.shape[-1] >= 3 else image[..., :1]
    maps = [jax.nn.relu(_conv(layers["conv1"], (rgb[None] - _MEAN) / _STD, 2))]
    x = _pool(maps[0])
    for stage in range(1, 5):
        for block in range(2):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            inner = jax.nn.relu(_conv(layers[f"{name}.conv1"], x, stride))
            skip = _conv(layers[f"{name}.downsample.0"], x, 2) if stride == 2 else x
            x = jax.nn.relu(_conv(layers[f"{name}.conv2"], inner, 1) + skip)
        maps.append(x)
    return maps


def _folded(stored: dict[str, np.ndarray], name: str) -> tuple[Array, Array]:
    norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
    gain = stored[f"{norm}.weight"] / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
    bias = stored[f"{norm}.bias"] - gain * stored[f"{norm}.running_mean"]
    return jnp.asarray(stored[f"{name}.weight"].transpose(2, 3, 1, 0) * gain), jnp.asarray(bias)


def _conv(layer: tuple[Array, Array], x: Array, stride: int) -> Array:
    kernel, bias = layer
    half = len(kernel) // 2
    if max(x.shape[1:3]) <= min(stride, half + 1):
        # One output pixel, and most of the kernel meets padding: the usual end for small images.
        used = kernel[half : half + x.shape[1], half : half + x.shape[2]]
        product = jnp.matmul(x.ravel(), used.reshape(x.size, -1), precision="highest")
        return (product + bias)[None, None, None]
    conv_fn: Any = OPS["conv"].for_gradients
    plain = {"dilation": (1, 1), "input_dilation": (1, 1), "groups": 1}
    return conv_fn(x, kernel, bias, strides=(stride,) * 2, padding=((half, half),) * 2, **plain)


def _pool(x: Array) -> Array:
    window = {"window": (3, 3), "strides": (2, 2), "padding": ((1, 1),) * 2, "dilation": (1, 1)}
    return OPS["max_pool"].evaluate(x, **window)
