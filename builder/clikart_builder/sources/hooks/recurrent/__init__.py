"""Layers with recurrent state, as CausalConvWithState and LinearAttention nodes."""
