"""From YAML to a `Spec`. Types, arguments and wiring are checked later, when it is expanded."""

from pathlib import Path

from transplant.errors import SpecError
from transplant.registry.control import BODY_KEYS
from transplant.spec import document
from transplant.spec.fields import Fields
from transplant.spec.inputs import parse_inputs
from transplant.spec.model import PREVIOUS, VERSION, Block, CapturedFrom, Layer, Output, Source, Spec, State, next_of

SPEC_KEYS = (
    "version",
    "source",
    "captured_from",
    "plugins",
    "inputs",
    "state",
    "blocks",
    "layers",
    "outputs",
    "ignore",
    "frozen",
    "tied",
)
LAYER_KEYS = ("name", "type", "inputs", "outputs", "repeat", "when", "layers")


def read_spec(path: Path) -> Spec:
    return parse_spec(document.read_text(path), path)


def parse_spec(text: str, path: Path | None = None) -> Spec:
    file = str(path or "spec")
    if (root := document.load(text, file)) in (None, ""):
        raise SpecError(f"{file}:1: The config is empty. `transplant init` writes one.")
    top = Fields(root, file, 1, "the config")
    if (version := top.value("version", VERSION)) not in (VERSION, str(VERSION)):
        advice = "Upgrade it." if type(version) is int and version > VERSION else f"Write 'version: {VERSION}'."
        raise top.fail("version", f"This transplant reads spec version {VERSION}, not {version!r}. {advice}")
    top = Fields(top.table, file, 1, "the config", SPEC_KEYS)
    blocks, tied = top.mapping("blocks"), top.mapping("tied")
    spec = Spec(
        inputs=parse_inputs(top.mapping("inputs"), top.mapping("state")),
        layers=_layers(top) if top.has("layers") else [],
        outputs=_outputs(top),
        blocks={name: _block(blocks, name) for name in blocks.table},
        source=_source(top, "source"),
        captured_from=_captured_from(top),
        plugins=top.texts("plugins") or [],
        ignore=top.texts("ignore") or [],
        frozen=top.texts("frozen") or [],
        tied={key: tied.text(key) for key in tied.table},
        path=path,
    )
    if not top.has("layers"):
        if not spec.source:
            raise top.fail("", "The config needs 'layers', or a 'source' to capture them from.")
        for key in ("blocks", "outputs", "state"):
            if top.has(key):
                raise top.fail(key, f"'{key}' has no meaning without 'layers': the model is captured from 'source'.")
    elif not spec.layers and not spec.outputs:
        raise top.wrong("layers", "a list of at least one layer")
    _add_state(spec, top.mapping("state"))
    return spec


def _add_state(spec: Spec, section: Fields) -> None:
    for name in section.table:
        fields, described = section.mapping(name, what=f"state '{name}'"), spec.inputs[name]
        start, shape = fields.value("start", 0), fields.value("start_shape")
        fits = isinstance(shape, list) and len(shape) == len(described.shape)
        if shape is not None and not (fits and all(map(_may_be, shape, described.shape))):
            raise fields.wrong("start_shape", f"a list of sizes that fits the shape {described.shape}")
        spec.outputs = spec.outputs or {"output_0": Output(PREVIOUS)}
        if next_of(name) in spec.outputs:
            raise fields.fail("next", f"The output '{next_of(name)}' is made from this. Remove it from 'outputs'.")
        spec.state[name], spec.outputs[next_of(name)] = (
            State(start, shape),
            Output(fields.text("next"), line=fields.line),
        )


def _may_be(size: object, axis: int | str) -> bool:
    return type(size) is int and (size == axis or (isinstance(axis, str) and 0 <= size < 2**31))


def _layers(owner: Fields) -> list[Layer]:
    if not isinstance(items := owner.table.get("layers"), list):
        raise owner.wrong("layers", "a list of layers")
    return [_layer(Fields(item, owner.file, owner.line_of("layers"), "a layer")) for item in items]


def _layer(fields: Fields) -> Layer:
    if "type" not in fields.table:
        raise fields.fail("", f"This layer has no 'type'. It has: {', '.join(fields.table) or 'nothing'}.")
    # A block of the user's may be named If, and have a parameter `then`.
    held = [key for key in BODY_KEYS.get(fields.text("type"), ()) if isinstance(fields.table.get(key), dict)]
    return Layer(
        type=fields.text("type"),
        name=fields.text("name") if fields.has("name") else None,
        arguments={key: fields.value(key) for key in fields.table if key not in (*LAYER_KEYS, *held)},
        inputs=fields.texts("inputs"),
        outputs=fields.texts("outputs"),
        repeat=fields.value("repeat"),
        when=fields.value("when", True),
        layers=_layers(fields) if "layers" in fields.table else None,
        bodies={key: _body(fields, key) for key in held},
        line=fields.line,
        lines=fields.table.lines,
    )


def _body(layer: Fields, key: str) -> Block:
    fields = layer.mapping(key, ("inputs", "layers", "outputs")[key != "body" :])
    layers = _layers(fields) if fields.has("layers") else []
    return Block(fields.texts("inputs") or [], {}, layers, fields.texts("outputs"), layer.line_of(key))


def _block(blocks: Fields, name: str) -> Block:
    fields = blocks.mapping(name, ("inputs", "params", "layers", "outputs"), f"block '{name}'")
    if isinstance(fields.table.get("params"), list):
        params = dict.fromkeys(fields.texts("params") or [], ...)
    else:
        params = {
            key: ... if default == "required" else default
            for key, default in document.literal(fields.mapping("params").table).items()
        }
    for param in params:
        if param in LAYER_KEYS or not param.isidentifier():
            raise fields.fail("params", f"'{param}' cannot name a parameter: use a word that is no key of a layer.")
    inputs = fields.texts("inputs")
    inputs = ["x"] if inputs is None else inputs
    return Block(inputs, params, _layers(fields), fields.texts("outputs"), blocks.line_of(name))


def _outputs(top: Fields) -> dict[str, Output]:
    if not isinstance(top.table.get("outputs"), dict):
        names = top.texts("outputs") or []
        if len(set(names)) < len(names):
            raise top.fail("outputs", "An output is listed twice. Give each a name: {first: x, second: x}")
        return {name: Output(name, line=top.line_of("outputs")) for name in names}
    section, outputs = top.mapping("outputs"), {}
    for name, thing in section.table.items():
        if isinstance(thing, dict):
            fields = section.mapping(name, ("from", "layout"), f"output '{name}'")
            value = fields.text("from") if fields.has("from") else name
            outputs[name] = Output(value, fields.layout(), fields.line)
        else:
            outputs[name] = Output(section.text(name), line=section.line_of(name))
    return outputs


def _source(top: Fields, key: str, *more_keys: str) -> Source | None:
    if not top.has(key):
        return None
    if isinstance(top.table[key], str):
        source = Source(top.text(key))
    else:
        fields = top.mapping(key, ("model", "args", *more_keys))
        source = Source(fields.text("model"), document.literal(fields.mapping("args").table))
    if ":" not in source.model:
        raise SpecError(
            f"{top.file}:{top.line_of(key)}: Name the model as file.py:Class or package.module:name, "
            f"not '{source.model}'."
        )
    return source


def _captured_from(top: Fields) -> CapturedFrom | None:
    source = _source(top, "captured_from", "digest", "optional")
    if source is None:
        return None
    if isinstance(top.table["captured_from"], str):
        return CapturedFrom(source.model)
    fields = top.mapping("captured_from")
    optional = fields.value("optional", False)
    if not isinstance(optional, bool):
        raise fields.wrong("optional", "true or false")
    return CapturedFrom(source.model, source.args, fields.text("digest") if fields.has("digest") else None, optional)
