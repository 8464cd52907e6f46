from .errors import ClikartError as ClikartError
from .indices import StepIndices as StepIndices
from .ops.attention.params import AttentionParams as AttentionParams
from .state import LayerSpec as LayerSpec
from .tensorrt.network import AttentionPlugins as AttentionPlugins
from .tensorrt.plugin import register as register
