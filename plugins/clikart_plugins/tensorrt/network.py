"""The attention plugin, for a TensorRT network and an execution loop of your own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import ceil
from typing import TYPE_CHECKING, Any, Protocol

from clikart_plugins.ops.attention.params import AttentionParams
from clikart_plugins.ops.base import states_of
from clikart_plugins.tensorrt import inputs as names
from clikart_plugins.tensorrt.host import PluginError, PluginHost, plugin_fields
from clikart_plugins.tensorrt.plugin import plugin_class, register

if TYPE_CHECKING:
    import torch

    from clikart_plugins.indices import StepIndices
    from clikart_plugins.ops.executors import Executors
    from clikart_plugins.state import CacheLayout

Shape = tuple[int, ...]


class Pooled(Protocol):
    """A `KVCache`."""

    layers: Any
    pools: Any


class AttentionPlugins:
    """The attention layers of one engine, from its network to its steps.

    To build: `add` each layer, give a profile the `index_shapes`, and build within `building`.
    To run, in this process or another: `deserialize`, `attach` a cache, and `execute` each step.
    """

    def __init__(
        self, trt: Any, layers: Sequence[AttentionParams], layout: CacheLayout = "paged"
    ) -> None:
        """`trt` is the `tensorrt` module."""
        if layout not in ("paged", "continuous"):
            raise PluginError(f"layout must be 'paged' or 'continuous', not {layout!r}.")
        if not layers or not all(isinstance(layer, AttentionParams) for layer in layers):
            raise PluginError("layers must be a list with one AttentionParams for each layer.")
        for layer in layers:
            layer.check_supported()
        register(trt)
        self._trt, self._layers, self._layout = trt, tuple(layers), layout
        self.cache_layers = [state.spec for state in states_of(layers, layout)]
        """What `KVCache` takes as its layers."""
        self._indices = names.engine_inputs(layers, layout)
        self._host = PluginHost(layers)
        self._plugins: list[Any] = []
        self._attached: tuple[Executors, dict[str, torch.Tensor]] | None = None

    def add(self, network: Any, layer: int, *inputs: Any) -> Any:
        """Adds layer number `layer` on q `[T, heads, D]` and k, v `[T, kv_heads, D]`.

        Returns its output, of q's shape. Index inputs that the network lacks are added to it.
        """
        if not 0 <= layer < len(self._layers):
            raise PluginError(f"There is no layer {layer}: {len(self._layers)} were described.")
        op, trt = self._layers[layer], self._trt
        if len(inputs) != len(op.inputs):
            raise PluginError(f"Layer {layer} takes {', '.join(op.inputs)}.")
        have = {t.name: t for t in map(network.get_input, range(network.num_inputs))}
        indices = [
            have.get(name)
            or network.add_input(name, trt.DataType.INT32, [_open(dim) for dim in dims])
            for name, dims, *_ in names.index_inputs(self._layers, self._layout)[layer]
        ]
        fields = {name: data.ravel() for name, data in plugin_fields(layer, op).items()}
        # The network holds only a pointer to the plugin.
        self._plugins.append(plugin_class(trt)(type(op), fields, None, True))
        return network.add_plugin_v3([*inputs, *indices], [], self._plugins[-1]).get_output(0)

    def index_shapes(
        self, max_sequences: int, max_seq_len: int, block_size: int = 16
    ) -> dict[str, tuple[Shape, Shape, Shape]]:
        """The min, opt and max shape of each index input, for caches up to these sizes."""
        longest_encoder = max(getattr(layer, "encoder_len", 1) for layer in self._layers)
        most = {
            names.SEQUENCES: max_sequences,
            names.SEQUENCES_AND_ONE: max_sequences + 1,
            names.BLOCKS: ceil(max_seq_len / block_size),
            names.ENCODER_BLOCKS: ceil(longest_encoder / block_size),
        }
        shapes = {}
        for name, tensor in self._indices.items():
            largest = tuple(most[dim] if isinstance(dim, str) else dim for dim in tensor.dims)
            shapes[name] = ((1,) * len(largest), largest, largest)
        return shapes

    def building(self) -> AbstractContextManager[None]:
        """Within it, TensorRT may run the plugins to time them, and they launch nothing."""
        return PluginHost.building()

    def deserialize(self, runtime: Any, plan: Any) -> Any:
        """`runtime.deserialize_cuda_engine(plan)`, for a plan with exactly these layers."""
        with self._host.adopting():
            engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise PluginError("TensorRT could not load the plan. Its logger has the cause.")
        return engine

    def attach(self, cache: Pooled, *, dtype: torch.dtype, max_tokens: int) -> None:
        """Compiles the kernels for `cache`, for q of `dtype` and steps of up to `max_tokens`."""
        from clikart_plugins.ops.executors import Executors

        if list(cache.layers) != self.cache_layers:
            raise PluginError("The cache has other layers. Make it from `cache_layers`.")
        executors = Executors(
            self._layers, cache.pools, kernels=True, dtype=dtype, max_tokens=max_tokens, replaced={}
        )
        self._host.lend(executors)
        buffers = {
            n: getattr(cache.pools[t.layer].indices, t.field) for n, t in self._indices.items()
        }
        self._attached = executors, buffers

    def execute(self, context: Any, step: StepIndices, stream: int) -> None:
        """Binds the index inputs and enqueues the engine, for what `prepare_step` last gave.

        Bind your own tensors first. `stream` is the handle of torch's current stream.
        """
        if self._attached is None:
            raise PluginError("The plugins have no cache. Call `attach` first.")
        executors, buffers = self._attached
        for name, tensor in buffers.items():
            # Rows past a step's sequences are empty sequences, so one binding serves all steps.
            if context.get_tensor_address(name) != tensor.data_ptr():
                if not context.set_input_shape(name, tuple(tensor.shape)):
                    raise PluginError(
                        f"The engine's profile does not take {name} at {tuple(tensor.shape)}. "
                        "Build it with the `index_shapes` of this cache's sizes."
                    )
                context.set_tensor_address(name, tensor.data_ptr())
        executors.plan(step)
        with self._host.executing():
            if not context.execute_async_v3(stream):
                raise PluginError("TensorRT could not run the engine. Its logger has the cause.")


def _open(dim: int | str) -> int:
    return -1 if isinstance(dim, str) else dim
