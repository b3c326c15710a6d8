"""What a converted model remembers of its source, in its metadata: enough to report on it and to verify it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from bnnrt.converters.report import LayerReport
from bnnrt.core.errors import BnnrtError

KEY = "bnnrt.record"
# Left out unless they are set, since 0.1 refuses them.
_LATER = ("direct", "zero", "pooled", "weights", "probes", "rearranged")
# These fields of the layers have a key of their own, which 0.1 passes over.
ADVICE_KEY = "bnnrt.advice"
_ADVICE = ("multiply_adds", "weight_levels", "input_levels", "stopped_at", "cure")


@dataclass(frozen=True)
class Origin:
    """The source's tensor that one result of ours stands for."""

    source: str
    channels_last: bool
    # For bits: the source's is `scale` times ours, padded (top, bottom, left, right), and a staircase of the tensor
    # `tap`. That is a stored key, and no tap of a window.
    scale: float = 1.0
    padding: list[int] = field(default_factory=lambda: [0, 0, 0, 0])
    tap: str | None = None
    tap_extent: list[int] | None = None
    tap_channels_last: bool = False
    tap_dtype: str | None = None
    zero: float = 0  # that is taken from our level before it is scaled
    pooled: bool = False  # ours is the mean of the source's pixels


@dataclass(frozen=True)
class Record:
    options: dict[str, Any]  # of the conversion
    origins: dict[str, Origin]
    plus_signs: list[str]  # results of the source's Sign nodes whose zero is taken as +1
    layers: list[LayerReport]
    notes: list[str]
    source_bytes: int
    direct: list[str] = field(default_factory=list)  # the 3×3 layers that `compile` took from the host as DirectConv
    probes: list[dict[str, list[int]]] = field(default_factory=list)  # shapes of the inputs' rows, if those vary
    rearranged: list[str] = field(default_factory=list)  # results of the products that were given another layout

    @property
    def forms(self) -> dict[str, str]:
        return {layer.name: layer.form for layer in self.layers if layer.form}

    @property
    def leaves_3x3(self) -> bool:
        """Whether a float 3×3 layer is the host's."""
        return any(layer.winograd and layer.op == "Conv" for layer in self.layers)

    def store(self, model: ir.Model) -> None:
        fields = asdict(self, dict_factory=lambda items: {key: own for key, own in items if own or key not in _LATER})
        advice = [{key: own for key in _ADVICE if (own := layer.pop(key)) is not None} for layer in fields["layers"]]
        model.metadata_props[KEY] = json.dumps(fields, separators=(",", ":"))
        if any(advice):
            model.metadata_props[ADVICE_KEY] = json.dumps(advice, separators=(",", ":"))

    @classmethod
    def of(cls, model: ir.Model) -> "Record | None":
        if KEY not in model.metadata_props:
            return None
        try:
            fields = json.loads(model.metadata_props[KEY])
            fields["origins"] = {name: Origin(**origin) for name, origin in fields["origins"].items()}
            advice = json.loads(model.metadata_props.get(ADVICE_KEY, "null")) or [{}] * len(fields["layers"])
            fields["layers"] = [
                LayerReport(**layer, **{key: more.get(key) for key in _ADVICE})
                for layer, more in zip(fields["layers"], advice, strict=True)
            ]
            return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            keys = " or ".join(repr(key) for key in (KEY, ADVICE_KEY) if key in model.metadata_props)
            raise BnnrtError(f"the model's metadata {keys} is damaged, or from a newer release") from error
