"""Makes a Functional model of the recorded layer calls. It is the last step for a whole model, and for each body."""

from transplant._support.backend import load_keras
from transplant._support.types import KerasTensor, Model
from transplant.build.fusion import fuse_formulas
from transplant.build.nesting import nest_by_module, nest_if_too_deep
from transplant.build.splitting import merge_slices
from transplant.build.tape import LayerNames, TapeStep, needed_steps, one_or_list, policy_for, weight_only_tensors


def assemble(
    inputs: list[KerasTensor],
    steps: list[TapeStep],
    outputs: dict[str, KerasTensor],
    names: LayerNames,
    name: str = "model",
    nested: bool = False,
) -> Model:
    """Drops the steps that no output needs, simplifies the others, and returns the model.

    Args:
        inputs: The model's `keras.Input` tensors.
        steps: The recorded layer calls. The list is not changed.
        outputs: The result tensors, by the names that the model's outputs get.
        names: Hands out the names of new layers.
        name: The model's name.
        nested: Whether each PyTorch module becomes a sub-model.
    """
    keras = load_keras()
    tensors = list(outputs.values())
    steps = needed_steps(steps, tensors)
    # Slices of a weight become a Split before fusion, because a reader sees each part as a weight of its own. Other
    # slices first get the chance to vanish into a formula.
    steps = merge_slices(steps, among=weight_only_tensors(steps))
    steps = merge_slices(fuse_formulas(steps, tensors, names))
    if nested:
        steps = nest_by_module(steps, tensors, names, port_names={*outputs, *(x.name for x in inputs)})
    steps = nest_if_too_deep(steps, tensors, names)
    read = {id(tensor) for tensor in tensors} | {id(tensor) for step in steps for tensor in step.inputs}
    unread = [tensor for tensor in inputs if id(tensor) not in read]
    if unread:
        tensors[0] = _attach_unread_inputs(tensors[0], unread, names)
    named_outputs = [
        keras.layers.Identity(name=output_name, dtype=policy_for([tensor]))(tensor)
        for output_name, tensor in zip(outputs, tensors, strict=True)
    ]
    return keras.Model(one_or_list(inputs), one_or_list(named_outputs), name=names.take(name))


def _attach_unread_inputs(output: KerasTensor, unread: list[KerasTensor], names: LayerNames) -> KerasTensor:
    """Returns `output` through a layer that also takes the unread inputs. Keras refuses an input that leads nowhere."""
    from transplant.layers import Formula

    arguments = ["x", *(f"unused{index}" for index in range(len(unread)))]
    layer = Formula("x", arguments, name=names.take("unused_inputs"), dtype=policy_for([output]))
    return layer([output, *unread])
