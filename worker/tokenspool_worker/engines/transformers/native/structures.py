"""The structures of llama.c, field for field."""

from ctypes import Structure, c_float, c_int, c_void_p


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields(c_void_p, "panels bias") + _fields(c_int, "inputs panel_count")


class Layer(Structure):
    _fields_ = (
        _fields(Matrix, "qkv out gate_up down")
        + _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm")
        + _fields(c_int, "window")
    )


class Model(Structure):
    _fields_ = (
        _fields(Matrix, "embeddings head")
        + _fields(c_void_p, "layers final_norm frequencies")
        + _fields(c_int, "layer_count hidden_size inner_size heads kv_heads head_size")
        + _fields(c_float, "epsilon attention_scale rope_scale")
    )


class Batch(Structure):
    _fields_ = _fields(c_void_p, "cache chunks tokens pages logits") + _fields(
        c_int, "page_count page_size chunk_count"
    )
