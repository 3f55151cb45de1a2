# A pix2pix-style U-Net generator with five nested blocks. Each block's layers are its Sequential `model`.
version: 1
inputs:
  image:
    shape: [batch, 3, height, width]
    example: [1, 3, 256, 256]
    axes: {height: {multiple_of: 32}, width: {multiple_of: 32}}
blocks:
  # In PyTorch the first LeakyReLU works in place, so the skip connection carries the *activated* input.
  Innermost:
    layers:
      - {name: model.0, type: LeakyReLU, negative_slope: 0.2}
      - {name: model.2, type: Conv2d, stride: 2, padding: 1}
      - {name: model.3, type: ReLU}
      - {name: model.5, type: ConvTranspose2d, stride: 2, padding: 1}
      - {name: model.6, type: BatchNorm2d}
      - {type: cat, inputs: [previous, model.0], dim: 1}
  Down:
    layers:
      - {name: model.0, type: LeakyReLU, negative_slope: 0.2}
      - {name: model.2, type: Conv2d, stride: 2, padding: 1}
      - {name: model.3, type: BatchNorm2d}
    outputs: [model.3, model.0]
  Up:
    inputs: [x, skip]
    layers:
      - {name: model.5, type: ReLU}
      - {name: model.6, type: ConvTranspose2d, stride: 2, padding: 1}
      - {name: model.7, type: BatchNorm2d}
      - {type: cat, inputs: [previous, skip], dim: 1}
layers:  # the Dropout layers at the missing numbers have p=0
  - {name: model.0.model.1, type: Conv2d, stride: 2, padding: 1}
  - {name: model.0.model.2, type: Down, outputs: [_, skip2]}
  - {name: model.0.model.2.model.4, type: Down, outputs: [_, skip3]}
  - {name: model.0.model.2.model.4.model.4, type: Down, outputs: [_, skip4]}
  - {name: model.0.model.2.model.4.model.4.model.4, type: Innermost}
  - {name: model.0.model.2.model.4.model.4, type: Up, inputs: [previous, skip4]}
  - {name: model.0.model.2.model.4, type: Up, inputs: [previous, skip3]}
  - {name: model.0.model.2, type: Up, inputs: [previous, skip2]}
  - {name: model.0.model.3, type: ReLU}
  - {name: model.0.model.5, type: ConvTranspose2d, stride: 2, padding: 1}
  - {name: model.1, type: Conv2d}
  - {name: mask, type: Sigmoid}
outputs: [mask]
# Nested blocks are registered twice, so the checkpoint holds their tensors again under these names.
ignore: ["*.submodule.*"]
