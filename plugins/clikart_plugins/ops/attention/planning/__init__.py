"""Turns a step into the kernels' work list, on the host, once per row group."""

from clikart_plugins.ops.attention.planning.planner import Planner
from clikart_plugins.ops.attention.planning.work_list import WorkList

__all__ = ["Planner", "WorkList"]
