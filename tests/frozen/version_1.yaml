# The keys of spec version 1 that run no code.
version: 1
inputs:
  image:
    shape: [batch, 3, height, width]
    example: [2, 3, 9, 12]
    dtype: float32
    range: [0, 255]
    axes: {height: {min: 8, max: 64}, width: {multiple_of: 2}}
    preprocess: {scale: 0.004, mean: [0.4, 0.5, 0.6], std: 0.25}
    layout: channels_last
blocks:
  Unit:
    inputs: [x]
    params: {act: required, normed: false}
    layers:
      - {name: conv, type: Conv2d, padding: 1, padding_mode: reflect}
      - {name: bn, type: BatchNorm2d, eps: 1e-3, when: $normed}
      - {name: out, type: $act}
    outputs: [out]
layers:
  - {name: units.$i, type: Unit, act: $act, normed: $i, repeat: {i: 0..1, act: [Tanh, Softsign]}}
  - {name: pool, type: MaxPool2d, kernel_size: 3, stride: 2, padding: 1, return_indices: true, outputs: [_, where]}
  - {name: gain, type: Parameter}
  - {name: gain_again, type: Parameter}
  - {name: shift, type: Buffer}
  - {name: half, type: tensor, data: [0.5], dtype: float32}
  - {type: mul, other: gain}
  - {type: add, other: shift}
  - {type: mul, inputs: [previous, half]}
  - {type: sub, other: gain_again}
  - {name: unpooled, type: MaxUnpool2d, inputs: [previous, where], kernel_size: 2}
  - {name: mask, type: interpolate, size: "image.shape[2:]", mode: bicubic}
  - name: tail
    type: Sequential
    layers:
      - {type: Upsample, scale_factor: 1.7, mode: bilinear}
      - {type: AvgPool2d, kernel_size: 3, stride: 2, ceil_mode: true}
      - {type: AdaptiveAvgPool2d, output_size: 5}
      - {type: AdaptiveMaxPool2d, output_size: 3}
  - {type: view, shape: [batch, size(1) * size(2), -1]}
outputs: {mask: {from: mask, layout: torch}, summary: previous}
ignore: ["spare.*"]
frozen: ["units.0.*"]
tied: {gain_again: gain}
